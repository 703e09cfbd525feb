/* A daemon whose children end badly: forks HOW [CHILDREN [EVERY]]. Each EVERYth child does HOW. */
#include "harness.h"

#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static const char *how;
static int is_unlucky;
static volatile int zero, sink;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sigjmp_buf recovery;

#define IS(name) (strcmp(how, name) == 0)

NOINLINE static void read_bad_pointer(void)
{
    sink = *(volatile int *)(0x58L + zero);
}

NOINLINE static int overflow(int depth)
{
    volatile char frame[200];

    frame[0] = depth;
    return overflow(depth + 1) + frame[0];
}

NOINLINE static void call_bad_pointer(void)
{
    ((void (*)(void))(0x12345000L + zero))();
    NO_TAIL_CALL;
}

NOINLINE static void take_lock(void)
{
    pthread_mutex_lock(&lock);
    NO_TAIL_CALL;
}

NOINLINE static void *hold_lock(void *unused)
{
    take_lock();
    pause();
}

NOINLINE static void *crashing_thread(void *unused)
{
    read_bad_pointer();
    return unused;
}

NOINLINE static void in_fork_handler(void)
{
    if (is_unlucky)
        IS("handler-hang") ? take_lock() : read_bad_pointer();
    NO_TAIL_CALL;
}

static void on_fault(int number)
{
    if (IS("survive"))
        siglongjmp(recovery, 1);
    if (IS("handle-abort"))
        abort();
    signal(number, SIG_DFL);
    raise(number);
}

NOINLINE static void forbid_getppid(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
    sink = getppid();
}

NOINLINE static void idle_in_every_way(int child)
{
    static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    pthread_mutex_t *shared = mmap(NULL, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;
    pthread_t thread;
    sem_t semaphore;

    if (child % 4 == 0) {
        pthread_mutex_lock(&own);
        pthread_cond_wait(&condition, &own);
    } else if (child % 4 == 1) {
        sem_init(&semaphore, 0, 0);
        sem_wait(&semaphore);
    } else if (child % 4 == 2) {
        pthread_mutex_lock(shared);
        pthread_mutex_lock(shared);
    } else {
        pthread_create(&thread, NULL, hold_lock, NULL);
        pthread_join(thread, NULL);
    }
}

NOINLINE static void misbehave(int child)
{
    pthread_t thread;

    if (IS("raise-again") || IS("handle-abort") || IS("survive"))
        signal(SIGSEGV, on_fault);
    if (IS("segv") || IS("raise-again") || IS("handle-abort") || IS("clone3") || IS("vfork"))
        read_bad_pointer();
    if (IS("survive") && !sigsetjmp(recovery, 1))
        read_bad_pointer();
    if (IS("overflow"))
        sink = overflow(0);
    if (IS("bad-call"))
        call_bad_pointer();
    if (IS("read-only"))
        *(volatile char *)keep("text") = 0;
    if (IS("bus"))
        sink =
            *(volatile int *)mmap(NULL, 4096, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
    if (IS("divide"))
        sink = child / zero;
    if (IS("illegal"))
        __builtin_trap();
    if (IS("trap"))
        __asm__ volatile("int3");
    if (IS("seccomp"))
        forbid_getppid();
    if (IS("bad-free") || IS("assert"))
        fclose(stderr);
    if (IS("bad-free"))
        free((char *)keep(malloc(64)) + 1 + zero);
    assert(!IS("assert"));
    if (IS("thread")) {
        pthread_create(&thread, NULL, crashing_thread, NULL);
        pthread_join(thread, NULL);
    }
    if (IS("secret")) {
        sink = write(open("/dev/null", O_WRONLY), getenv("PASSWORD"), 7);
        execl("/no/such/program", "program", NULL);
        abort();
    }
    if (IS("hang"))
        take_lock();
    if (IS("idle"))
        idle_in_every_way(child);
    while (IS("spin"))
        sched_yield();
    if (IS("pause")) {
        say_number(getpid());
        pause();
    }
}

NOINLINE static pid_t start_child(int child, char *program)
{
    pid_t pid;

    if (IS("spawn"))
        return posix_spawn(&pid, program, NULL, NULL, (char *[]){program, NULL}, NULL) ? -1 : pid;
    if (IS("clone3"))
        pid = syscall(SYS_clone3, (long[8]){[4] = SIGCHLD}, 64);
    else
        pid = IS("vfork") ? vfork() : fork();
    if (pid == 0) {
        sink = getuid();
        if (is_unlucky)
            misbehave(child);
        _exit(0);
    }
    return pid;
}

int main(int argc, char **argv)
{
    long children = argc > 2 ? atol(argv[2]) : 1, every = argc > 3 ? atol(argv[3]) : 1;
    pthread_t holder;

    how = argv[1];
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (IS("handler") || IS("handler-hang"))
        pthread_atfork(NULL, NULL, in_fork_handler);
    if (IS("hang") || IS("handler-hang"))
        pthread_create(&holder, NULL, hold_lock, NULL);
    pause_at("ready");
    if (IS("itself"))
        read_bad_pointer();
    if (IS("unloaded"))
        dlclose(dlopen(getenv("CHILD"), RTLD_NOW));

    double start = seconds();
    for (long child = 1; child <= children; child++) {
        is_unlucky = child % every == 0;

        pid_t pid = start_child(child, getenv("CHILD"));
        if (!strstr("handler-hang idle spin", how) || IS("handler"))
            waitpid(pid, NULL, 0);
    }
    if (IS("timed"))
        say_number((seconds() - start) * 1e6 / children);
    pause_at("done");
}

/* Does something that tracing could disturb or misjudge: delicate HOW. It loses nothing. */
#include "harness.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucontext.h>

#define IS(name) (strcmp(how, name) == 0)

static const char *how;
static void *volatile job;
static ucontext_t main_context, coroutine;

static void start(void *run(void *))
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, run, NULL));
}

static void *spawn_for_ever(void *unused)
{
    for (pid_t child;; waitpid(child, NULL, 0))
        CHECK(!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ));
}

/* It cannot be stopped until its child is gone. */
static void *wait_in_vfork(void *unused)
{
    if (!vfork())
        pause();
}

/* SIGCHLD is ignored by default, so untraced it wakes nobody. */
static void wait_through_ignored_signals(void)
{
    int events = epoll_create1(0), semaphore = semget(IPC_PRIVATE, 1, 0600);
    pid_t parent = getpid();
    double began = seconds();
    sigset_t none;

    if (!fork()) {
        for (int i = 0; i < 40; i++) {
            usleep(50000);
            kill(parent, SIGCHLD);
        }
        _exit(semop(semaphore, &(struct sembuf){0, 1}, 1));
    }
    CHECK(epoll_wait(events, &(struct epoll_event){0}, 1, 300) == 0);
    CHECK(seconds() - began >= 0.3);
    sigemptyset(&none);
    CHECK(sigtimedwait(&none, NULL, &(struct timespec){0, 300000000}) < 0 && errno == EAGAIN);
    CHECK(seconds() - began >= 0.6 && seconds() - began < 1.9);
    CHECK(!semop(semaphore, &(struct sembuf){0, -1}, 1));
    semctl(semaphore, 0, IPC_RMID);
}

/* A child drains the pipe when the test says so. */
static void write_much(void)
{
    static char data[1 << 20];
    int ends[2];

    pipe(ends);
    if (!fork()) {
        usleep(100000);
        pause_at("writing");
        while (read(ends[0], data, sizeof data) > 0)
            continue;
    }
    job = malloc(40);
    CHECK(write(ends[1], data, sizeof data) == sizeof data);
}

static void *wait_in_epoll(void *unused)
{
    CHECK(!epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1));
}

static void *do_nothing(void *unused)
{
    return unused;
}

/* The main thread stops for each new thread, so it is often stopped when a signal comes. */
static void clone_amid_ignored_signals(void)
{
    pid_t parent = getpid(), sender = fork();
    pthread_t thread;

    while (!sender && !kill(parent, SIGCHLD))
        usleep(300);
    start(wait_in_epoll);
    for (double end = seconds() + 2; seconds() < end; pthread_join(thread, NULL))
        pthread_create(&thread, NULL, do_nothing, NULL);
    kill(sender, SIGKILL);
}

/* Blocking writes that are nearly always in the kernel, and running there. */
static void write_without_end(void)
{
    static char data[4 << 20];
    int ends[2];

    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    if (!fork()) {
        close(ends[0]);
        while (read(ends[1], data, 1 << 16) > 0)
            continue;
        _exit(0);
    }
    say("done");
    while (!poll(&(struct pollfd){0, POLLIN}, 1, 0)) {
        free(job);
        job = malloc(40);
        CHECK(write(ends[0], data, sizeof data) == sizeof data);
    }
    say("whole");
    exit(0);
}

static void be_done(void)
{
    pause_at("done");
    exit(0);
}

/* The handler's or the coroutine's stack lies above this frame. */
NOINLINE static void hold_and_switch(void)
{
    void *volatile held = malloc(40);

    if (IS("coroutine"))
        swapcontext(&main_context, &coroutine);
    raise(SIGUSR1);
    NO_TAIL_CALL;
}

NOINLINE static void switch_to_local_stack(void)
{
    char stack[65536];

    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){stack, 0, sizeof stack};
    makecontext(&coroutine, be_done, 0);
    sigaltstack(&coroutine.uc_stack, NULL);
    struct sigaction action = {.sa_handler = (void (*)(int))be_done, .sa_flags = SA_ONSTACK};
    sigaction(SIGUSR1, &action, NULL);
    hold_and_switch();
    keep(stack);
}

/* Takes the only pointer into a frame far below where the thread waited before. */
NOINLINE static void take_job_and_sleep(void)
{
    void *volatile frame[4096];

    frame[0] = job;
    job = NULL;
    pause_at("taken");
}

NOINLINE static void make_job(void)
{
    job = malloc(40);
}

static void *free_after_main(void *unused)
{
    usleep(500000);
    for (int i = 0; i < 200; i++)
        free(((void **)job)[i]), ((void **)job)[i] = NULL;
    exit(0);
}

int main(int argc, char **argv)
{
    how = argv[1];
    /* Too much to copy in one pause. */
    if (IS("deepens"))
        mmap(NULL, 32 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    pause_at("ready");
    for (int i = 0; IS("spawns") && i < 4; i++)
        start(spawn_for_ever);
    if (IS("vfork")) {
        job = malloc(40);
        start(wait_in_vfork);
        usleep(100000);
    }
    if (IS("ignores-signals"))
        wait_through_ignored_signals();
    if (IS("clones-amid-signals"))
        clone_amid_ignored_signals();
    if (IS("keeps-writing"))
        write_without_end();
    if (IS("writes"))
        write_much();
    if (IS("coroutine") || IS("alternate-stack"))
        switch_to_local_stack();
    if (IS("deepens")) {
        make_job();
        scrub_stack();
        pause_at("done");
        take_job_and_sleep();
    }
    if (IS("frees-after-main")) {
        job = malloc(200 * sizeof job);
        for (int i = 0; i < 200; i++)
            ((void **)job)[i] = malloc(100000);
        start(free_after_main);
        pthread_exit(NULL);
    }
    be_done();
}

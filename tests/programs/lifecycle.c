/* A process that changes shape while it is traced: lifecycle HOW [PROGRAM]. */
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define IS(name) (strcmp(how, name) == 0)

static const char *how;

NOINLINE static void leak(void)
{
    for (int i = 0; i < 101; i++)
        keep(calloc(1, 100));
}

static void *outlive_main(void *is_first)
{
    usleep(100000);
    pause_at(is_first ? "ready" : "alone");
    leak();
    scrub_stack();
    pause_at("done");
    exit(0);
}

static void *sleep_for_ever(void *unused)
{
    pause();
}

int main(int argc, char **argv)
{
    struct sock_filter deny_unknown_calls[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 335, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    pthread_t thread;

    how = argv[1];
    if (IS("seccomp"))
        CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                     &(struct sock_fprog){4, deny_unknown_calls}));
    for (int i = 0; IS("many-threads") && i < 1000; i++)
        CHECK(!pthread_create(&thread, NULL, sleep_for_ever, NULL));
    if (!IS("main-has-exited"))
        pause_at("ready");
    if (IS("main-has-exited") || IS("main-exits")) {
        pthread_create(&thread, NULL, outlive_main, (void *)(long)IS("main-has-exited"));
        pthread_exit(NULL);
    }
    if (IS("drops-root"))
        CHECK(!setgid(65534) && !setuid(65534));
    if (IS("execs"))
        execl(argv[2], argv[2], NULL);
    if ((IS("child-leaks") || IS("child-stays") || IS("child-execs")) && fork()) {
        wait(NULL);
        pause_at("done");
        return 0;
    }
    if (IS("child-execs")) {
        close(0);
        close(1);
        dup(dup(2));
        execl(argv[2], argv[2], NULL);
    }
    leak();
    scrub_stack();
    if (IS("child-stays"))
        say_number(getpid());
    if (!IS("child-leaks"))
        pause_at("done");
}

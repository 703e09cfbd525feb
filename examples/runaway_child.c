/* An agent that forks to run a package query. Between fork and exec, the child waits for its timer
 * thread to acknowledge. Only the parent has that thread, so the child waits for ever.
 */
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static volatile int asked, acknowledged;

static void *timer_thread(void *unused)
{
    for (;; usleep(10000))
        acknowledged = asked;
    return unused;
}

NOINLINE static void close_sockets(void)
{
    sigset_t all;

    sigfillset(&all);
    for (asked = 1; !acknowledged;)
        sigprocmask(SIG_SETMASK, &all, NULL);
}

NOINLINE static void run_query(void)
{
    pid_t child = fork();

    if (child == 0) {
        /* So that the example cleans up after itself. */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close_sockets();
        execlp("dpkg-query", "dpkg-query", "--version", NULL);
        _exit(127);
    }
    waitpid(child, NULL, 0);
}

int main(void)
{
    pthread_t timer;

    pthread_create(&timer, NULL, timer_thread, NULL);
    sleep(3);
    run_query();
}

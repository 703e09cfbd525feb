/* A child does what ptrace itself changes, and its wait status is printed: under_ptrace HOW. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#define IS(name) !strcmp(argv[1], name)

static void *exec_a_shell(void *unused)
{
    execl("/bin/sh", "sh", "-c", "exit 7", NULL);
    return NULL;
}

int main(int argc, char **argv)
{
    int status;

    if (!strncmp(argv[1], "init", 4))
        CHECK(!unshare(CLONE_NEWPID));
    if (fork()) {
        wait(&status);
        say_number(status & ~0x80);
        return 0;
    }
    if (IS("thread-execs")) {
        pthread_create(&(pthread_t){0}, NULL, exec_a_shell, NULL);
        pause();
    }
    if (IS("init-faults"))
        *(volatile int *)keep(NULL) = 1;
    if (IS("init-aborts"))
        abort();
    if (IS("init-traps"))
        __asm__ volatile("int3");
    if (IS("init-is-signalled") && !fork()) {
        usleep(100000);
        kill(1, SIGTERM);
        usleep(100000);
        _exit(kill(1, SIGSTOP));
    }
    _exit(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 600) + 5);
}

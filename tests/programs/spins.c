/* Forks a child that spins in the way that the argument names, and waits for it. */
#include "harness.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

static const char *how;
static volatile long counter;

#define IS(name) (strcmp(how, name) == 0)

NOINLINE static void juggle_masks(void)
{
    sigset_t all, before;

    sigfillset(&all);
    sigemptyset(&before);
    sigaddset(&before, SIGTERM);
    sigprocmask(SIG_BLOCK, &before, NULL);
    for (;;) {
        sigprocmask(SIG_BLOCK, &all, &before);
        sigprocmask(SIG_SETMASK, &before, NULL);
    }
}

NOINLINE static void read_at_end(void)
{
    int ends[2];
    char byte;

    pipe(ends);
    close(ends[1]);
    while (poll(&(struct pollfd){ends[0], POLLIN}, 1, -1))
        counter += read(ends[0], &byte, 1);
}

NOINLINE static void accept_without_descriptors(int log)
{
    int server = socket(AF_UNIX, SOCK_STREAM, 0);

    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3});
    while (accept(server, NULL, NULL) < 0)
        counter += write(log, "accept failed\n", 14);
}

NOINLINE static void *yield(void *unused)
{
    for (;;)
        sched_yield();
}

NOINLINE static void step_up(void)
{
    for (int i = 0; i < 100; i++)
        counter++;
}

NOINLINE static void step_down(void)
{
    for (int i = 0; i < 100; i++)
        counter--;
}

NOINLINE static void compute(void)
{
    for (;;) {
        step_up();
        step_down();
    }
}

NOINLINE static void warm_up(void)
{
    for (double end = seconds() + 2; seconds() < end;)
        step_up();
}

static void ignore_fault(int number) {}

NOINLINE static void fault(void)
{
    *(volatile int *)(8 + counter) = 1;
}

NOINLINE static void spin(void)
{
    pthread_t thread;

    if (IS("masks"))
        juggle_masks();
    if (IS("end-of-file"))
        read_at_end();
    if (IS("accept"))
        accept_without_descriptors(open("/dev/null", O_WRONLY));
    if (IS("thread") && !pthread_create(&thread, NULL, yield, NULL))
        pause();
    while (IS("no-time-out"))
        poll(NULL, 0, 0);
    if (IS("compute") && signal(SIGTERM, SIG_IGN) != SIG_ERR)
        compute();
    if (IS("changes"))
        warm_up(), compute();
    if (IS("fault") && signal(SIGSEGV, ignore_fault) != SIG_ERR)
        fault();
    NO_TAIL_CALL;
}

NOINLINE static void run_helper(void)
{
    int output[2];
    char byte;
    pid_t child;

    pipe(output);
    if ((child = fork()) == 0)
        spin();
    close(output[1]);
    say_number(child);
    if (IS("end-of-file"))
        read(output[0], &byte, 1);
    waitpid(child, NULL, 0);
    NO_TAIL_CALL;
}

int main(int argc, char **argv)
{
    how = argv[1];
    pause_at("ready");
    run_helper();
    return 0;
}

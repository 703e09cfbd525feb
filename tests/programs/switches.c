/* Has signals interrupt its allocations, to switch stacks or walk them: switches HOW.
 * It keeps exactly one block in each ROUNDS of each loop, and prints how many it kept.
 */
#include "harness.h"

#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#define IS(name) (strcmp(how, name) == 0)
#define STACK_BYTES (1 << 18)

static const char *how;
static volatile long kept, samples, cut_samples;
static ucontext_t contexts[2];
static int current;
static double end;

static void *map(size_t size)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* No lock is taken, so a handler or a coroutine may do it at any moment. */
NOINLINE static void keep_one_page(void)
{
    for (int i = 0; i < 10; i++)
        munmap(map(4096), 4096);
    keep(map(4096));
    __sync_fetch_and_add(&kept, 1);
}

NOINLINE static void keep_one_block(void)
{
    for (int i = 0; i < 20; i++)
        free(keep(malloc(64)));
    keep(malloc(24));
    kept++;
}

static void map_on_other_stack(int number)
{
    munmap(map(4096), 4096);
}

static void take_backtrace(int number)
{
    void *frames[64];
    int depth = backtrace(frames, 64);
    static void *outermost;

    outermost = outermost ?: frames[depth - 1];
    samples++;
    cut_samples += frames[depth - 1] != outermost;
}

static void switch_coroutine(int number)
{
    current ^= 1;
    swapcontext(&contexts[current ^ 1], &contexts[current]);
}

static void run_coroutine(void)
{
    while (seconds() < end)
        keep_one_page();
    for (;;)
        pause();
}

static void *work(void *alternate_stack)
{
    sigset_t none = {0};

    sigaltstack(&(stack_t){alternate_stack, 0, STACK_BYTES}, NULL);
    if (IS("backtraces"))
        take_backtrace(0);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    ualarm(700, 700);
    while (seconds() < end)
        IS("coroutines") ? keep_one_page() : keep_one_block();
    /* The other coroutine finishes its round. */
    while (seconds() < end + 0.1)
        continue;
    ualarm(0, 0);
    return NULL;
}

int main(int argc, char **argv)
{
    /* Mapped first, so that it lies above the thread's own stack. */
    char *other_stack = map(STACK_BYTES);
    struct sigaction action = {.sa_flags = SA_RESTART};
    sigset_t alarm = {0};
    pthread_t thread;

    how = argv[1];
    action.sa_flags |= IS("alternate-stack") ? SA_ONSTACK : 0;
    action.sa_handler = IS("coroutines")   ? switch_coroutine
                        : IS("backtraces") ? take_backtrace
                                           : map_on_other_stack;
    sigaction(SIGALRM, &action, NULL);
    getcontext(&contexts[1]);
    contexts[1].uc_stack = (stack_t){map(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&contexts[1], run_coroutine, 0);
    sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, NULL);
    backtrace(&(void *){0}, 1);

    pause_at("ready");
    end = seconds() + (argc > 2 ? atof(argv[2]) : 1);
    pthread_create(&thread, NULL, work, other_stack);
    pthread_join(thread, NULL);
    CHECK(!IS("backtraces") || samples > 100);
    say_number(cut_samples);
    say_number(kept);
    pause_at("done");
}

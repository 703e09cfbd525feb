/* Has an allocator of its own, and goes around a part of it in the way that argv[1] names. */
#include "harness.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

static char arena[1 << 22], large_global[1 << 25], coroutine_stack[1 << 16];
static char *next = arena;
static void *spare, *volatile result;
static ucontext_t coroutine, first, second;
static pthread_barrier_t left;
static int switches;

static inline void *take(void)
{
    void *block = spare ? spare : (next += 64) - 64;

    spare = spare ? *(void **)spare : NULL;
    return block;
}

static inline void give(void *block)
{
    *(void **)block = spare;
    spare = block;
}

NOINLINE void *xx_malloc(size_t size)
{
    if (switches)
        swapcontext(&coroutine, &first);
    return take();
}

NOINLINE void xx_free(void *block)
{
    give(block);
}

NOINLINE static void in_coroutine(void)
{
    result = xx_malloc(64);
    setcontext(&second);
}

static void *go_on(void *barrier)
{
    if (barrier)
        pthread_barrier_wait(barrier);
    swapcontext(&second, &coroutine);
    return NULL;
}

static void *begin(void *unused)
{
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){coroutine_stack, 0, sizeof coroutine_stack};
    makecontext(&coroutine, in_coroutine, 0);
    switches = 1;
    swapcontext(&first, &coroutine);
    switches = 0;
    return NULL;
}

static void *fill_cache(void *unused)
{
    for (int size = 16; size < 1000; size += 16)
        free(keep(malloc(size)));
    return NULL;
}

static void in_thread(void *(*function)(void *))
{
    pthread_t thread;

    pthread_create(&thread, NULL, function, NULL);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv)
{
    pause_at("ready");
#define WAY(name) if (!strcmp(argv[1], name))
    WAY("allocations")
        for (int i = 0; i < 1000; i++)
            xx_free(keep(take()));
    WAY("frees") {
        for (int i = 0; i < 1000; i++)
            give(keep(xx_malloc(64)));
        /* It is free, and no pointer to it is left. */
        spare = NULL;
    }
    WAY("memory")
        memset((void *)syscall(SYS_mmap, 0, 1 << 25, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 1 << 25);
    WAY("nothing") {
        memset(keep(large_global), 1, sizeof large_global);
        for (int i = 0; i < 1000; i++)
            xx_free(keep(xx_malloc(64)));
    }
    WAY("threads")
        for (int i = 0; i < 50; i++)
            in_thread(fill_cache);
    WAY("returns-elsewhere") {
        pthread_t thread;

        pthread_barrier_init(&left, NULL, 2);
        pthread_create(&thread, NULL, go_on, &left);
        begin(NULL);
        pthread_barrier_wait(&left);
        pthread_join(thread, NULL);
    }
    WAY("returns-after-its-thread") in_thread(begin), go_on(NULL);
    scrub_stack();
    pause_at("done");
}

/* Threads whose stacks have no guard mapping between them: thread_stacks lose|overflow|grow.
 *
 * glibc 2.42 makes them so. Under an older one, the program takes the mapping away itself.
 */
#include "harness.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define MADV_GUARD_INSTALL 102

static pthread_barrier_t done;

static void merge_guard(void)
{
    pthread_attr_t own;
    char *stack;
    size_t size;

    pthread_getattr_np(pthread_self(), &own);
    pthread_attr_getstack(&own, (void **)&stack, &size);
    pthread_attr_destroy(&own);
    CHECK(!mprotect(stack - 4096, 4096, PROT_READ | PROT_WRITE));
    CHECK(!madvise(stack - 4096, 4096, MADV_GUARD_INSTALL));
}

NOINLINE static void lose(void)
{
    void *volatile deep[2048];

    deep[0] = calloc(1, 1500);
}

NOINLINE static int recurse(int depth)
{
    volatile char frame[200] = {depth};

    return recurse(depth + 1) + frame[0];
}

static void *run(void *what)
{
    merge_guard();
    if (!strcmp(what, "overflow"))
        recurse(0);
    if (!strcmp(what, "grow"))
        memset(keep(__builtin_alloca(4 << 20)), 1, 4 << 20);
    lose();
    pthread_barrier_wait(&done);
    while (strcmp(what, "end"))
        pause();
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[8];

    pthread_barrier_init(&done, NULL, 9);
    pause_at("ready");
    if (!strcmp(argv[1], "overflow") && fork())
        return wait(NULL) < 0;
    for (int i = 0; i < 8; i++)
        pthread_create(&threads[i], NULL, run, i % 2 ? "end" : argv[1]);
    pthread_barrier_wait(&done);
    for (int i = 1; i < 8; i += 2)
        pthread_join(threads[i], NULL);
    pause_at("done");
}

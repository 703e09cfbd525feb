/* Every allocation function, with the calls that must leave no trace. */
#include "harness.h"

#include <errno.h>
#include <malloc.h>
#include <stdint.h>

#ifndef __GLIBC__
#define pvalloc valloc
#endif

static volatile size_t huge = SIZE_MAX / 2, zero;
static void *volatile null;

#define LEAK(name, count, call)           \
    NOINLINE static void name(void)       \
    {                                     \
        for (int i = 0; i < count; i++) { \
            keep(call);                   \
            free(keep(call));             \
        }                                 \
    }

static inline void *aligned(size_t size)
{
    void *block;

    CHECK(posix_memalign(&block, 64, size) == 0);
    return block;
}

LEAK(by_malloc, 101, malloc(13))
LEAK(by_calloc, 103, calloc(3, 17))
LEAK(by_realloc, 107, realloc(keep(malloc(8)), 1900))
LEAK(by_realloc_of_null, 109, realloc(null, 23))
LEAK(by_reallocarray, 113, reallocarray(keep(malloc(8)), 5, 29))
LEAK(by_posix_memalign, 127, aligned(31))
LEAK(by_aligned_alloc, 131, aligned_alloc(128, 256))
LEAK(by_small_memalign, 137, memalign(8, 37))
LEAK(by_valloc, 3, valloc(41))
LEAK(by_large_malloc, 5, malloc(1 << 20))
LEAK(by_empty_malloc, 7, malloc(zero))
LEAK(by_pvalloc, 11, pvalloc(4096))

NOINLINE static void survives_failures(void)
{
    void *block = keep(malloc(43)), *result = block;

    CHECK(!keep(malloc(huge)) && !keep(calloc(huge, 4)) && !keep(realloc(block, huge)));
    CHECK(!keep(reallocarray(block, huge + 1, 2)));
    CHECK(posix_memalign(&result, 64, huge) == ENOMEM && posix_memalign(&result, 3, 8) == EINVAL);
    free(null);
}

NOINLINE static void resizes_to_nothing(void)
{
    free(keep(realloc(keep(malloc(47)), zero)));
}

int main(int argc, char **argv)
{
    void *older = keep(malloc(53));

    pause_at("ready");
    free(older);
    by_malloc();
    by_calloc();
    by_realloc();
    by_realloc_of_null();
    by_reallocarray();
    by_posix_memalign();
    by_aligned_alloc();
    by_small_memalign();
    by_valloc();
    by_large_malloc();
    by_empty_malloc();
    /* valgrind aborts at pvalloc. */
    if (argc > 1)
        by_pvalloc();
    survives_failures();
    resizes_to_nothing();
    pause_at("done");
}

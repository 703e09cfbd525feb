/* Changes its resident memory in one way: growth HOW. */
#include "harness.h"

#include <fcntl.h>
#include <sys/mman.h>

#define IS(name) (strcmp(argv[1], name) == 0)
#define MB (1L << 20)

static char *reserve(size_t size, int flags)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
}

#define TOUCHES(name)                                  \
    NOINLINE static void name(char *start, long size)  \
    {                                                  \
        for (long at = 0; at < size; at += 4096)       \
            ((volatile char *)start)[at] = 1;          \
    }

TOUCHES(fills_pool) TOUCHES(fills_huge_pages) TOUCHES(gives_back)

NOINLINE static void only_reads(volatile char *start, long size)
{
    for (long at = 0; at < size; at += 4096)
        start[at];
}

NOINLINE static void reads_a_file(char *start, long size)
{
    CHECK(read(open("/dev/zero", O_RDONLY), start, size) == size);
}

int main(int argc, char **argv)
{
    char *pool = reserve(512 * MB, MAP_PRIVATE);

    madvise(pool, 512 * MB, MADV_NOHUGEPAGE);
    pause_at("ready");
    if (IS("touches")) {
        char *huge = (char *)((long)reserve(22 * MB, MAP_PRIVATE) + 2 * MB & -2 * MB);

        madvise(huge, 20 * MB, MADV_HUGEPAGE);
        fills_huge_pages(huge, 20 * MB);
        fills_pool(pool, 13 * MB);
        gives_back(pool + 100 * MB, 7 * MB);
        madvise(pool + 100 * MB, 5 * MB, MADV_DONTNEED);
        only_reads(pool + 200 * MB, 9 * MB);
        reads_a_file(pool + 300 * MB, 3 * MB);
        return pause_at("done");
    }

    double start = seconds();
    for (long tick = 0; tick < 1000; tick++) {
        while (seconds() < start + tick / 20.0)
            usleep(2000);
        if (IS("heap"))
            memset(keep(malloc(100000)), 1, 100000);
        if (IS("shared"))
            fills_pool(reserve(102400, MAP_SHARED), 100000);
        if (IS("anonymous"))
            fills_pool(pool + tick * 100000, 100000);
        if (IS("step") && tick == 80)
            fills_pool(pool, 50 * MB);
        if (IS("noise")) {
            madvise(pool, 10 * MB, MADV_DONTNEED);
            fills_pool(pool, rand() % (10 * MB));
        }
    }
}

/* Holds blocks from many distinct stacks: many STACKS BLOCKS-EACH. */
#include "harness.h"

#define LEVELS 20

static long blocks_each;

static void branch(long path, int level);

NOINLINE static void left(long path, int level)
{
    branch(path, level);
    __asm__ volatile("nop");
}

NOINLINE static void right(long path, int level)
{
    branch(path, level);
    __asm__ volatile("nop; nop");
}

static inline __attribute__((always_inline)) void branch(long path, int level)
{
    if (level == LEVELS)
        for (long i = 0; i < blocks_each; i++)
            keep(malloc(24));
    else
        (path >> level & 1 ? left : right)(path, level + 1);
}

int main(int argc, char **argv)
{
    blocks_each = atol(argv[2]);
    pause_at("ready");
    for (long path = 0; path < atol(argv[1]); path++)
        branch(path, 0);
    pause_at("done");
}

/* Fills and drains the heap three times, past the number of entries that memtrace leaves vacant. */
#include "harness.h"

#define BLOCKS 100003

static void *blocks[BLOCKS];

NOINLINE static void wave(size_t size)
{
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = malloc(size);
    for (int i = 0; i < BLOCKS; i++)
        if (i % 1000)
            free(keep(blocks[i]));
}

int main(void)
{
    pause_at("ready");
    wave(24);
    wave(20);
    wave(100);
    pause_at("done");
}

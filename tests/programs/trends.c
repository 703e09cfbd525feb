/* Four stacks: one grows, one allocates once, one fills a cache, one is a burst that drains. */
#include "harness.h"

void *history[100000], *settings, *cache[100], *queue[1000];

#define MAKES(name)                                                                                \
    NOINLINE static void *name(size_t size) { return memset(keep(malloc(size)), 1, size); }

MAKES(grows) MAKES(initialises) MAKES(caches) MAKES(bursts)

int main(void)
{
    pause_at("ready");
    settings = initialises(100000);

    double start = seconds();
    for (int tick = 0;; tick++) {
        while (seconds() < start + tick / 100.0)
            usleep(1000);
        history[tick] = grows(1000);
        free(cache[tick % 100]);
        cache[tick % 100] = caches(5000);
        for (int i = 0; i < 1000 && tick == 150; i++)
            queue[i] = bursts(10000);
        for (int i = 1; i < 1000 && tick == 151; i++)
            free(queue[i]);
    }
}

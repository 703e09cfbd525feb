/* A daemon that works every millisecond: ticker HOW. When told to, it prints its longest stall. */
#include "harness.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define IS(name) (strcmp(how, name) == 0)

static void *held[64];

static char *map(size_t size, int flags)
{
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

int main(int argc, char **argv)
{
    const char *how = argv[1];
    char *page = map(4096, 0);
    double longest = 0;

    if (IS("sparse"))
        map(1UL << 40, MAP_NORESERVE)[1UL << 39] = 1;
    if (IS("large"))
        map(64 << 20, MAP_POPULATE);
    pause_at("ready");
    say("ticking");
    for (long i = 0; !poll(&(struct pollfd){0, POLLIN}, 1, 0); i++) {
        double start = seconds();

        free(held[i % 64]);
        held[i % 64] = malloc(100);
        page[0] = 1;
        madvise(page, 4096, MADV_DONTNEED);
        if (IS("forks") && i % 50 == 0 && (fork() ?: (_exit(0), 0)))
            wait(NULL);
        usleep(1000);
        longest = seconds() - start > longest ? seconds() - start : longest;
    }
    say_number(longest * 1000);
}

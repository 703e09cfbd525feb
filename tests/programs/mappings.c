/* Maps and unmaps anonymous memory in every way. Sizes are in pages. */
#include "harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#define PAGE 4096L
#define MAPS(name)                                                                          \
    NOINLINE static char *name(void *at, long pages, int flags)                             \
    {                                                                                       \
        return keep(mmap(at, pages * PAGE, 3, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0)); \
    }

MAPS(holed) MAPS(moved) MAPS(covered) MAPS(covering) MAPS(reserved) MAPS(released) MAPS(failed)

NOINLINE static void *large_malloc(void *unused)
{
    return keep(malloc(1 << 24));
}

int main(void)
{
    pthread_t thread;

    pause_at("ready");

    char *block = holed(NULL, 100, MAP_POPULATE);
    munmap(block + 10 * PAGE, 7 * PAGE - 1);
    CHECK(munmap(block + 1, PAGE) < 0);
    mremap(moved(NULL, 10, MAP_POPULATE), 10 * PAGE, 500 * PAGE, MREMAP_MAYMOVE);
    block = covered(NULL, 50, MAP_POPULATE);
    covering(block + 5 * PAGE, 11, MAP_FIXED);
    mmap(block + 40 * PAGE, 3 * PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED,
         open("/etc/passwd", O_RDONLY), 0);
    *reserved(NULL, 1 << 20, MAP_NORESERVE) = 1;
    munmap(released(NULL, 20, 0), 20 * PAGE);
    CHECK(failed(NULL, 1L << 40, 0) == MAP_FAILED);
    pthread_create(&thread, NULL, large_malloc, NULL);
    pthread_join(thread, NULL);
    pause_at("done");
}

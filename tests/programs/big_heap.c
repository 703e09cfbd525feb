/* Builds a list of BLOCKS blocks of SIZE bytes, loses 101 more, and keeps a thread running that
 * notes the longest time that it stood still: big_heap BLOCKS SIZE. It says that time in ms.
 */
#include "harness.h"

#include <errno.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/mman.h>

void **list;
static volatile double longest;

static void *heartbeat(void *unused)
{
    int events = epoll_create1(0);

    for (double last = seconds(), now;; last = now) {
        CHECK(epoll_wait(events, &(struct epoll_event){0}, 1, 1) == 0);
        now = seconds();
        longest = now - last > longest ? now - last : longest;
    }
}

NOINLINE static void lose(void)
{
    for (int i = 0; i < 101; i++)
        keep(calloc(1, 200));
}

NOINLINE static void build(long blocks, size_t size)
{
    for (long i = 0; i < blocks; i++) {
        void **node = memset(malloc(size), 1, size);

        *node = list;
        list = node;
    }
}

int main(int argc, char **argv)
{
    pthread_t thread;

    /* The scan must not touch this. */
    keep(mmap(NULL, 1 << 30, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    pause_at("ready");
    lose();
    build(atol(argv[1]), atol(argv[2]));
    scrub_stack();
    pthread_create(&thread, NULL, heartbeat, NULL);
    usleep(20000);
    pause_at("done");
    say_number(longest * 1000);
}

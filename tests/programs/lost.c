/* Loses some blocks and keeps others, each in its own way. */
#include "harness.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/mman.h>

struct node {
    struct node *next;
    char padding[40];
};

void *registry;
static __thread void *per_thread;
static void **older_block, **mapped;

#define MAKES(name) NOINLINE static void *name(size_t size) { return keep(calloc(1, size)); }

MAKES(lost_plain) MAKES(lost_list) MAKES(lost_cycle) MAKES(lost_in_cache) MAKES(lost_in_fast_bin)
MAKES(lost_in_bin) MAKES(lost_in_thread) MAKES(lost_before_top)
MAKES(kept_by_global) MAKES(kept_by_interior) MAKES(kept_by_thread_local) MAKES(kept_by_stack)
MAKES(kept_by_older_block) MAKES(kept_by_mapping) MAKES(kept_by_epoll)

NOINLINE static struct node *chain(void *make(size_t), int length, int is_cycle)
{
    struct node *last = make(sizeof *last), *first = last;

    for (int i = 1; i < length; i++) {
        struct node *node = make(sizeof *node);

        node->next = first;
        first = node;
    }
    last->next = is_cycle ? first : NULL;
    return keep(first);
}

/* The only pointer to each block is left behind in a chunk that is freed. */
NOINLINE static void lose_in_free_chunks(void *make(size_t), size_t size, int count)
{
    void **holders[count];

    for (int i = 0; i < count; i++) {
        holders[i] = keep(malloc(size));
        holders[i][size / 8 - 2] = make(2000);
    }
    for (int i = 0; i < count; i++)
        free(keep(holders[i]));
}

NOINLINE static void *lose_and_end(void *unused)
{
    for (int i = 0; i < 5; i++) {
        void *volatile on_stack = lost_in_thread(200);
    }
    return NULL;
}

NOINLINE static void *keep_and_sleep(void *ready)
{
    void *volatile on_stack = kept_by_stack(300);

    per_thread = kept_by_thread_local(400);
    pthread_barrier_wait(ready);
    pause();
    return per_thread;
}

NOINLINE static void work(int has_epoll)
{
    static char *volatile interior;
    static pthread_barrier_t ready;
    pthread_t thread;

    for (int i = 0; i < 101; i++)
        lost_plain(100);
    chain(lost_list, 13, 0);
    chain(lost_cycle, 7, 1);
    registry = chain(kept_by_global, 1009, 0);
    interior = (char *)kept_by_interior(500) + 123;
    *older_block = kept_by_older_block(600);
    *mapped = kept_by_mapping(700);
    if (has_epoll)
        epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, 0,
                  &(struct epoll_event){0, {kept_by_epoll(800)}});
    pthread_barrier_init(&ready, NULL, 2);
    pthread_create(&thread, NULL, keep_and_sleep, &ready);
    pthread_barrier_wait(&ready);
    pthread_create(&thread, NULL, lose_and_end, NULL);
    pthread_join(thread, NULL);
    lose_in_free_chunks(lost_in_bin, 5000, 3);
    lose_in_free_chunks(lost_in_cache, 300, 5);
    lose_in_free_chunks(lost_in_fast_bin, 64, 17);
    /* The arena's pointer to the top chunk points into this block's last word. */
    lost_before_top(100008);
}

int main(int argc, char **argv)
{
    older_block = keep(calloc(1, 64));
    mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pause_at("ready");
    work(argc > 1);
    scrub_stack();
    pause_at("done");
}

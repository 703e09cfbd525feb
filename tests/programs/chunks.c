/* Allocates and frees at random in several arenas, and says each block that is left. */
#include "harness.h"

#include <malloc.h>
#include <pthread.h>

#define THREADS 3
#define SLOTS 3000

static void *slots[THREADS][SLOTS];
static pthread_barrier_t finished;

static void *churn(void *number)
{
    unsigned seed = (long)number;

    for (int i = 0; i < 30000; i++) {
        void **slot = &slots[(long)number][rand_r(&seed) % SLOTS];
        size_t limits[] = {100, 100, 1000, 5000, 120000, number ? 120000 : 200};
        size_t size = rand_r(&seed) % limits[rand_r(&seed) % 6];

        free(*slot);
        *slot = i % 7 == 0 ? NULL : i % 50 == 1 ? memalign(256, size) : malloc(size);
    }
    free(slots[(long)number][0]);
    slots[(long)number][0] = malloc(40 << 20);
    pthread_barrier_wait(&finished);
    while (number)
        pause();
    return NULL;
}

int main(void)
{
    char line[64];
    pthread_t thread;

    pthread_barrier_init(&finished, NULL, THREADS);
    pause_at("ready");
    for (long i = 1; i < THREADS; i++)
        pthread_create(&thread, NULL, churn, (void *)i);
    churn(NULL);
    say("listing");
    for (void **slot = slots[0]; slot < slots[0] + THREADS * SLOTS; slot++)
        if (*slot && snprintf(line, sizeof line, "%lu %zu", *slot, malloc_usable_size(*slot)))
            say(line);
    pause_at("done");
}

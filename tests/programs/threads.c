/* Threads that resize and free each other's blocks, in a seeded order. Says what is left. */
#include "harness.h"

#include <pthread.h>

#define THREADS 7
#define SLOTS 257

static size_t *slots[SLOTS];

NOINLINE static void *trade(void *number)
{
    unsigned seed = (size_t)number;

    for (int i = 0; i < 20011; i++) {
        size_t **slot = &slots[rand_r(&seed) % SLOTS], size = 8 + rand_r(&seed) % 3000;
        size_t *block = __atomic_exchange_n(slot, NULL, __ATOMIC_ACQ_REL);

        if (rand_r(&seed) % 2) {
            block = realloc(block, size);
        } else {
            free(block);
            block = rand_r(&seed) % 2 ? malloc(size) : calloc(size, 1);
        }
        *block = size;
        free(__atomic_exchange_n(slot, block, __ATOMIC_ACQ_REL));
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    size_t bytes = 0, count = 0;

    pause_at("ready");
    for (size_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, trade, (void *)i);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < SLOTS; i++)
        if (slots[i])
            bytes += *slots[i], count++;
    say_number(bytes);
    say_number(count);
    pause_at("done");
}

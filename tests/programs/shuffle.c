/* Threads move the only pointers to some blocks about, without end: shuffle MEGABYTES BLOCKS.
 * The slots lie all over that much memory.
 */
#include "harness.h"

#include <pthread.h>
#include <sys/mman.h>

#define SLOTS 64

static void **memory;
static size_t stride;

NOINLINE static void *moved(void)
{
    return keep(calloc(1, 48));
}

NOINLINE static void lose(void)
{
    for (int i = 0; i < 101; i++)
        keep(calloc(1, 200));
}

static void *shuffle(void *number)
{
    unsigned seed = (size_t)number;

    for (void *held = NULL;;) {
        held = __atomic_exchange_n(&memory[rand_r(&seed) % SLOTS * stride], held, __ATOMIC_ACQ_REL);
        /* One of them also passes its pointer through the heap. */
        if (number && seed % 64 == 0) {
            void **volatile box = malloc(32);

            box[2] = held;
            held = NULL;
            usleep(50);
            held = box[2];
            free(box);
        }
    }
}

int main(int argc, char **argv)
{
    size_t size = atol(argv[1]) << 20;
    pthread_t thread;

    memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    stride = size / 8 / SLOTS;
    pause_at("ready");
    for (int i = 0; i < atoi(argv[2]); i++)
        memory[i * stride] = moved();
    lose();
    scrub_stack();
    for (size_t i = 0; i < 2; i++)
        pthread_create(&thread, NULL, shuffle, (void *)i);
    pause_at("done");
}

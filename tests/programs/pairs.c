/* Times malloc/free pairs at a given stack depth: pairs DEPTH THREADS PAIRS. Prints ns a pair. */
#include "harness.h"

#include <pthread.h>

#ifdef OPERATORS
#define malloc _Znwm
#define free _ZdlPv
void *malloc(size_t), free(void *);
#endif

static long depth, pairs;

NOINLINE static void descend(long levels)
{
    if (levels > 1) {
        volatile char frame[24];

        frame[0] = 0;
        descend(levels - 1 + frame[0]);
    } else {
        for (long i = 0; i < pairs; i++)
            free(keep(malloc(64)));
    }
    NO_TAIL_CALL;
}

static void *work(void *unused)
{
    descend(depth);
    return unused;
}

int main(int argc, char **argv)
{
    long threads = atol(argv[2]);
    pthread_t workers[threads];

    /* A thread has three frames of its own. */
    depth = atol(argv[1]) - 3;
    pairs = atol(argv[3]);
    while (pause_at("ready")) {
        double start = seconds();

        for (long i = 0; i < threads; i++)
            pthread_create(&workers[i], NULL, work, NULL);
        for (long i = 0; i < threads; i++)
            pthread_join(workers[i], NULL);
        say_number((seconds() - start) * 1e9 / pairs);
    }
}

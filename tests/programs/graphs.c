/* Builds a random graph of blocks: graphs SEED BALLAST-MEGABYTES MOVING.
 *
 * What `kept` allocates stays reachable, and what `lost` allocates does not. Some blocks of both
 * kinds are older than the trace. With MOVING, threads keep passing roots through a pipe, and
 * keep replacing the blocks that the roots hang from.
 */
#include "harness.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/socket.h>

#define BLOCKS 600
#define OLD 100
#define ROOTS 12
#define LINK_BYTES 10
#define HEADER 48

struct graph {
    /* Inverted, so that they are no pointers. */
    uintptr_t blocks[BLOCKS];
    size_t sizes[BLOCKS], used[BLOCKS];
};

static struct graph graphs[2];
static unsigned seed;
static char globals[ROOTS * LINK_BYTES] __attribute__((aligned(8)));
static int pipe_ends[2], socket_ends[2], relay[2], is_moving;
static __thread void *volatile local;
static pthread_barrier_t settled;

static unsigned below(unsigned limit)
{
    return rand_r(&seed) % limit;
}

NOINLINE static void *kept(size_t size)
{
    return keep(calloc(1, size));
}

NOINLINE static void *lost(size_t size)
{
    return keep(calloc(1, size));
}

NOINLINE static void allocate(int first, int end)
{
    for (int i = first; i < end; i++)
        for (int kind = 0; kind < 2; kind++) {
            size_t size = HEADER + 64 + below(below(100) ? 900 : 300000);

            free(keep(malloc(below(2000))));
            graphs[kind].blocks[i] = ~(uintptr_t)(kind ? lost(size) : kept(size));
            graphs[kind].sizes[i] = size;
            graphs[kind].used[i] = HEADER;
        }
}

/* Writes a pointer of a random kind into two words, and returns how many bytes it took. */
NOINLINE static size_t point(char *place, struct graph *graph, int target)
{
    uintptr_t block = ~graph->blocks[target], inside = block + below(graph->sizes[target]);
    uintptr_t tag = (uintptr_t)below(65536) << 48;
    uintptr_t kinds[] = {block, inside, block | below(16), block | tag, inside | tag};
    int kind = below(5), shift = kind < 4 && !below(3) ? below(8) : 0;

    memcpy(place + shift, &kinds[kind], 8);
    return shift ? 16 : 8;
}

static int link_up(struct graph *from, int source, struct graph *to, int target)
{
    if (from->used[source] + 16 > from->sizes[source])
        return 0;
    from->used[source] += point((char *)~from->blocks[source] + from->used[source], to, target);
    return 1;
}

NOINLINE static void *hold(void *number)
{
    void *volatile on_stack = (void *)~graphs[0].blocks[(long)number];

    if ((long)number % 2)
        local = on_stack, on_stack = NULL;
    pthread_barrier_wait(&settled);
    for (;;)
        pause();
}

/* Each round, the root hangs from a new block of another size. */
NOINLINE static void *pass_on(void *number)
{
    for (unsigned own = (long)number;;) {
        void **old, **new = malloc(16 + rand_r(&own) % 3000);

        CHECK(read(relay[0], &old, 8) == 8);
        new[1] = old[1];
        old[1] = NULL;
        free(old);
        CHECK(write(relay[1], &new, 8) == 8);
        usleep(rand_r(&own) % 200);
    }
}

NOINLINE static void root(long number)
{
    static char *free_place = globals;
    char message[16] __attribute__((aligned(8))) = {0};
    pthread_t thread;

    switch (below(is_moving ? 5 : 4)) {
    case 0:
        if (free_place + 16 <= globals + sizeof globals) {
            free_place += point(free_place, graphs, number);
            break;
        }
    case 1:
        point(message, graphs, number);
        CHECK(write(below(2) ? pipe_ends[1] : socket_ends[1], message, 16) == 16);
        break;
    case 2:
    case 3:
        pthread_create(&thread, NULL, hold, (void *)number);
        pthread_barrier_wait(&settled);
        break;
    default: {
        void **carrier = malloc(16);

        carrier[1] = (void *)~graphs[0].blocks[number];
        CHECK(write(relay[1], &carrier, 8) == 8);
    }
    }
}

NOINLINE static void build(void)
{
    allocate(OLD, BLOCKS);
    /* Old and new blocks lead to each other. */
    for (int i = 0; i < BLOCKS; i++)
        for (struct graph *graph = graphs; graph < graphs + 2; graph++) {
            int other = below(i + 1);
            uintptr_t block = graph->blocks[i], size = graph->sizes[i];

            graph->blocks[i] = graph->blocks[other], graph->sizes[i] = graph->sizes[other];
            graph->blocks[other] = block, graph->sizes[other] = size;
        }
    for (int i = ROOTS; i < BLOCKS; i++)
        while (!link_up(graphs, below(i), graphs, i))
            ;
    /* These make cycles, and lead from what is lost to anything. */
    for (int i = 0; i < BLOCKS; i++) {
        link_up(graphs, below(BLOCKS), graphs, below(BLOCKS));
        link_up(graphs + 1, below(BLOCKS), graphs + !!below(4), below(BLOCKS));
    }
    for (long i = 0; i < ROOTS; i++)
        root(i);
}

int main(int argc, char **argv)
{
    static char *volatile ballast;
    size_t ballast_bytes = atol(argv[2]) << 20;
    pthread_t thread;

    seed = atoi(argv[1]);
    is_moving = atoi(argv[3]);
    ballast = memset(malloc(ballast_bytes), 1, ballast_bytes);
    pipe(pipe_ends), pipe(relay);
    socketpair(AF_UNIX, SOCK_STREAM, 0, socket_ends);
    pthread_barrier_init(&settled, NULL, 2);
    allocate(0, OLD);
    pause_at("ready");
    build();
    scrub_stack();
    for (long i = 0; i < 2 * is_moving; i++)
        pthread_create(&thread, NULL, pass_on, (void *)i);
    usleep(20000);
    pause_at("done");
}

/* A heap with a past: late HOW. Asked again, it says what mallinfo2 does, and then trims. */
#include "harness.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#define IS(name) (strcmp(how, name) == 0)
#define BLOCKS 200000

struct link {
    struct link *next, *previous;
    char name[84];
};

register void *in_register __asm__("r14");
static const char *how;
struct link *head, *tail;
void *pins[BLOCKS], *volatile reserve, *volatile last;
static __thread void *volatile own;

NOINLINE static void lose(void)
{
    for (int i = 0; i < 101; i++)
        keep(calloc(1, 1000));
    last = calloc(1, 5000);
}

/* Of each `period` blocks, one stays. */
NOINLINE static void fragment(void **blocks, int count, size_t size, int period)
{
    for (int i = 0; i < count; i++)
        blocks[i] = memset(malloc(size), 1, size);
    for (int i = 0; i < count; i++)
        if (i % period != period - 1)
            free(blocks[i]), blocks[i] = NULL;
}

static void *fragment_and_sleep(void *barrier)
{
    static int started;

    /* Over 64 MiB, so that the arena has several heaps. */
    fragment(pins + 30000 * __sync_fetch_and_add(&started, 1), 30000, 3000, 100);
    own = calloc(1, 70000);
    pthread_barrier_wait(barrier);
    pause();
}

static void *churn(void *first)
{
    void **slots = first;

    for (unsigned seed = (long)first;;) {
        int at = rand_r(&seed) % 1000;
        void **old = slots[at], **new = calloc(1, 24 + rand_r(&seed) % (at % 2 ? 100 : 3000));

        *new = calloc(1, 40);
        slots[at] = new;
        if (old)
            free(*old), free(old);
    }
}

NOINLINE static void make_list(int count)
{
    for (int i = 0; i < count; i++) {
        struct link *new = calloc(1, sizeof *new);

        new->previous = tail;
        tail = *(tail ? &tail->next : &head) = new;
    }
}

static void *grow(void *unused)
{
    for (;; usleep(100))
        make_list(30);
}

NOINLINE static void break_up_heap(void)
{
    if (IS("no-brk"))
        mmap(sbrk(0) + 4096, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    for (int i = 0; i < 500; i++) {
        pins[i] = memset(malloc(20000), 1, 20000);
        if (IS("sbrk") && i % 100 == 0)
            memset(sbrk(4097 + 100 * i), 1, 4097);
    }
}

NOINLINE static void keep_in_file(void)
{
    int file = open("pointers", O_RDWR | O_CREAT, 0600);
    void **shared = (ftruncate(file, 4096), mmap(NULL, 4096, PROT_WRITE | PROT_READ, MAP_SHARED, file, 0));

    for (int i = 0; i < 100; i++)
        shared[i] = calloc(1, 900);
}

NOINLINE static void catch_faults(void)
{
    sigaltstack(&(stack_t){calloc(1, 65536), 0, 65536}, NULL);
    signal(SIGSEGV, exit);
    reserve = calloc(1, 5000);
}

NOINLINE static void damage(void)
{
    char *first = keep(malloc(100)), *second = keep(malloc(100));
    char *word = IS("overflows-top") ? second + 104 : IS("overflows") ? first + 104 : second;

    if (IS("writes-to-freed"))
        free(first), free(second);
    memset(keep(word), 'A', 8);
    say_number((long)word);
}

/* The only pointer to a block is in a register, while the thread sleeps. */
NOINLINE static void wait_with_register(int milliseconds)
{
    struct epoll_event event;
    int waiter = epoll_create1(0);
    double start;

    in_register = calloc(1, 777);
    lose();
    say("ready");
    do {
        start = seconds();
        scrub_stack();
        CHECK(epoll_wait(waiter, &event, 1, milliseconds) == 0);
        CHECK(seconds() - start < milliseconds / 1e3 + 0.1);
    } while (milliseconds < 1000);
    say("done");
}

int main(int argc, char **argv)
{
    pthread_barrier_t barrier;
    pthread_t thread;

    how = argv[1];
    if (IS("register"))
        return wait_with_register(atoi(argv[2])), 0;
    if (IS("only-mapped"))
        reserve = memset(malloc(1 << 25), 1, 1 << 25);
    else
        lose();
    if (IS("fragments"))
        fragment(pins, 20000, 4000, 50);
    if (IS("fast-bins"))
        fragment(pins, BLOCKS, 100, 1000);
    pthread_barrier_init(&barrier, NULL, 3);
    for (int i = 0; i < 2 && IS("arenas"); i++)
        pthread_create(&thread, NULL, fragment_and_sleep, &barrier);
    if (IS("arenas"))
        pthread_barrier_wait(&barrier);
    if (IS("list") || IS("churns"))
        make_list(argc > 2 ? atoi(argv[2]) : BLOCKS);
    if (IS("churns"))
        pthread_create(&thread, NULL, churn, pins), pthread_create(&thread, NULL, churn, pins + 1000);
    if (IS("sbrk") || IS("no-brk"))
        break_up_heap();
    if (IS("file"))
        keep_in_file();
    if (IS("grows"))
        pthread_create(&thread, NULL, grow, NULL);
    if (IS("untouched"))
        reserve = malloc(1L << 30);
    if (IS("signal-stack"))
        catch_faults();
    scrub_stack();
    pause_at("ready");
    if (IS("overflows") || IS("overflows-top") || IS("writes-to-freed"))
        return damage(), pause();
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 info = mallinfo2();
#else
    struct mallinfo info = mallinfo();
#endif
    say_number(info.uordblks + info.hblkhd);
    say_number(info.fordblks);
    pause_at("counted");
    malloc_trim(0);
    pause_at("trimmed");
}

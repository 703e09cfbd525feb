/* One fault, or one healthy habit, for each name: faults NAME. It works 100 times a second. */
#include "harness.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <pthread.h>
#include <regex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define MB (1L << 20)

struct entry {
    struct entry *next;
    char *name;
    char value[400];
};

struct entry *sessions, *send_queue, **queue_end = &send_queue;
void *cache[20000], *audit_trail[100000], *history[100000], *last_replies[100];
char *output_buffer, *pool;
size_t output_size, output_room;
long tick, kept;

static inline void *filled(size_t size)
{
    return memset(keep(malloc(size)), 1, size);
}

static char *mapped(size_t size, int flags)
{
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

    madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

/* ---- Lost ---- */

NOINLINE void reject_request(void)
{
    keep(filled(700));
}

NOINLINE void resolve_peer(void)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *found;

    CHECK(getaddrinfo("127.0.0.1", "80", &hints, &found) == 0);
}

NOINLINE void match_rule(void)
{
    regex_t rule;

    CHECK(regcomp(&rule, "^/api/[a-z]+$", REG_EXTENDED) == 0);
}

NOINLINE void list_interfaces(void)
{
    struct ifaddrs *found;

    CHECK(getifaddrs(&found) == 0);
}

NOINLINE void list_devices(void)
{
    struct dirent **entries;

    CHECK(scandir("/proc/self/ns", &entries, NULL, NULL) > 0);
    free(entries);
}

NOINLINE char *copy_name(void)
{
    return keep(filled(3000));
}

NOINLINE void parse_config(void)
{
    struct entry *entry = keep(calloc(1, sizeof *entry));

    entry->name = copy_name();
    keep(entry);
}

NOINLINE void *obtain(size_t size)
{
    return keep(filled(size));
}

NOINLINE void read_header(void) { free(obtain(64)); }
NOINLINE void read_body(void) { free(obtain(5000)); }
NOINLINE void log_denial(void) { keep(obtain(900)); }

NOINLINE void note_event(const char *text)
{
    keep(strdup(text));
}

NOINLINE void on_login(void) { note_event("login"); NO_TAIL_CALL; }
NOINLINE void on_logout(void) { note_event("a user has logged out"); NO_TAIL_CALL; }
NOINLINE void on_idle(void) { note_event("nothing at all has happened for a while"); NO_TAIL_CALL; }

/* ---- Kept ---- */

NOINLINE void open_session(void)
{
    struct entry *entry = filled(sizeof *entry);

    entry->name = copy_name();
    entry->next = sessions;
    sessions = entry;
}

NOINLINE void queue_reply(void)
{
    struct entry *entry = keep(calloc(1, sizeof *entry + 2000));

    *queue_end = entry;
    queue_end = &entry->next;
}

NOINLINE void send_reply(void)
{
    struct entry *entry = send_queue;

    send_queue = entry->next;
    free(entry);
}

NOINLINE void append_output(size_t size)
{
    if (output_size + size > output_room)
        output_buffer = realloc(output_buffer, output_room = 2 * (output_size + size));
    memset(output_buffer + output_size, 1, size);
    output_size += size;
}

NOINLINE void extend_log(size_t size)
{
    output_buffer = realloc(output_buffer, output_size + size);
    memset(output_buffer + output_size, 1, size);
    output_size += size;
}

static void *open_sessions(void *unused)
{
    for (;; usleep(500))
        open_session();
}

NOINLINE void load_batch(void)
{
    for (int i = 0; i < 500; i++)
        history[kept++] = filled(8000);
}

NOINLINE void remember(void)
{
    history[kept++] = filled(2000);
}

/* Each of 1,024 paths has a stack of its own. */
NOINLINE void route(long path, int depth)
{
    if (!depth) {
        remember();
    } else if (path & 1) {
        route(path >> 1, depth - 1);
        __asm__ volatile("nop");
    } else {
        route(path >> 1, depth - 1);
        __asm__ volatile("nop; nop");
    }
    NO_TAIL_CALL;
}

NOINLINE void cache_put(long key, size_t size)
{
    free(cache[key % 20000]);
    cache[key % 20000] = filled(size);
}

NOINLINE void audit(size_t size)
{
    audit_trail[kept++] = filled(size);
}

NOINLINE void map_buffer(void)
{
    history[kept++] = memset(mmap(NULL, 65536, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 65536);
}

NOINLINE void create_pool(void)
{
    pool = mapped(1024 * MB, MAP_PRIVATE);
    NO_TAIL_CALL;
}

NOINLINE void *decode_reply(void *place)
{
    void *parts[1000];

    for (int i = 0; i < 1000; i++)
        parts[i] = filled(4000);
    *(void **)place = filled(2000);
    for (int i = 0; i < 1000; i++)
        free(parts[i]);
    for (;;)
        pause();
}

static void churn(int pairs)
{
    for (int i = 0; i < pairs; i++)
        free(keep(malloc(100 + i % 7 * 100)));
}

#define IS(name) (strcmp(how, name) == 0)

static void prepare(const char *how)
{
    for (long i = 0; i < 20000 && strstr(how, "cache"); i++)
        cache_put(i, IS("varied-cache") ? 100 + rand() % 4000 : 1000);
    for (long i = 0; i < 30000 && (IS("earlier-loss") || IS("old-loss")); i++)
        reject_request();
    for (long i = 0; i < 3000 && IS("earlier-sessions"); i++)
        open_session();
    if (IS("segment"))
        pool = mapped(1024 * MB, MAP_SHARED);
    if (IS("untouched-blocks"))
        pool = calloc(1024, MB);
    scrub_stack();
}

static void lose(const char *how)
{
    if (IS("error-path") || IS("earlier-loss") || IS("busy-loss"))
        tick % 3 ? free(filled(700)) : reject_request();
    if (IS("getaddrinfo"))
        resolve_peer();
    if (IS("regcomp") && tick % 5 == 0)
        match_rule();
    if (IS("getifaddrs") && tick % 5 == 0)
        list_interfaces();
    if (IS("scandir") && tick % 5 == 0)
        list_devices();
    if (IS("tree"))
        parse_config();
    if (IS("wrapper"))
        read_header(), read_body(), log_denial();
    if (IS("copies"))
        on_login(), on_logout(), on_idle();
    if (IS("one-loss") && tick == 5)
        reject_request();
}

static void grow(const char *how)
{
    pthread_t thread;

    if (IS("sessions") || IS("earlier-sessions") || IS("one-loss") || IS("busy-sessions"))
        open_session();
    if (IS("slow-reader"))
        queue_reply(), queue_reply(), send_reply();
    if (IS("doubling"))
        append_output(20000);
    if (IS("resizing"))
        extend_log(5000);
    if (IS("after-warm-up"))
        audit(tick < 200 ? 40000 : 1000);
    if (IS("in-a-thread") && !tick)
        pthread_create(&thread, NULL, open_sessions, NULL);
    if (IS("steps") && tick % 170 == 30)
        load_batch();
    if (IS("many-paths"))
        route(tick, 10);
    if (IS("cache-and-audit"))
        audit(600);
    if (IS("cache-and-its-twin"))
        audit(1000), audit(1000), audit(1000);
    if (IS("cache-and-a-slow-twin"))
        audit(1000);
    if (IS("mappings"))
        map_buffer();
    if (IS("pool") && !pool)
        create_pool();
    if (IS("pool") || IS("segment") || IS("untouched-blocks"))
        memset(pool + tick * 40000, 1, 40000);
    if (IS("raw-mappings"))
        memset((void *)syscall(SYS_mmap, 0, 65536, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 65536);
    if (IS("segments"))
        memset(mapped(65536, MAP_SHARED), 1, 65536);
    if (IS("arenas") && tick % 60 == 0 && kept < 100)
        pthread_create(&thread, NULL, decode_reply, &last_replies[kept++]);
}

static void stay(const char *how)
{
    for (long i = 0; i < 10 && strstr(how, "cache"); i++)
        cache_put(tick * 10 + i, IS("varied-cache") ? 100 + rand() % 4000 : 1000);
    if (IS("warm-up") && tick < 100)
        audit(100000);
    if (IS("trickle") && tick % 10 == 0)
        audit(32);
    if (IS("reserving") && tick % 50 == 0)
        history[kept++] = malloc(256 * MB);
    if (IS("batches")) {
        free(history[tick % 130]);
        history[tick % 130] = tick / 130 % 2 ? NULL : filled(20000);
    }
}

int main(int argc, char **argv)
{
    const char *how = argv[1];

    prepare(how);
    pause_at("ready");
    for (double start = seconds();; tick++) {
        while (seconds() < start + tick / 100.0)
            usleep(3000);
        lose(how);
        grow(how);
        stay(how);
        churn(strstr(how, "busy") ? 6000 : 3);
        scrub_stack();
    }
}

/* Allocates by names other than malloc's: jemalloc's with a prefix, GLib's, or its own pool's. */
#include "harness.h"

#if defined JEMALLOC
void *je_malloc(size_t), *je_mallocx(size_t, int), je_free(void *),
    je_sdallocx(void *, size_t, int);

NOINLINE static void work(void)
{
    for (int i = 0; i < 101; i++) {
        keep(je_malloc(100));
        keep(je_mallocx(200, 0));
        keep(malloc(300));
        je_free(keep(je_malloc(400)));
        je_sdallocx(keep(je_mallocx(500, 0)), 500, 0);
    }
}
#elif defined GLIB
#include <glib.h>

NOINLINE static void work(void)
{
    GList *kept = NULL, *freed = NULL;

    for (int i = 0; i < 101; i++) {
        kept = g_list_prepend(kept, NULL);
        g_slice_free1(100, g_slice_alloc0(100));
    }
    for (int i = 0; i < 10007; i++)
        freed = g_list_prepend(freed, NULL);
    g_list_free(freed);
}
#else
static struct pool {
    char *next, *end;
} pool;

NOINLINE void *pool_take(struct pool *from, size_t size)
{
    if (from->next + size > from->end) {
        from->next = malloc(4096);
        from->end = from->next + 4096;
    }
    from->next += size;
    return from->next - size;
}

NOINLINE void pool_give(struct pool *to, void *block)
{
    keep(block);
}

NOINLINE static void work(void)
{
    for (int i = 0; i < 101; i++) {
        keep(pool_take(&pool, 96));
        pool_give(&pool, pool_take(&pool, 160));
    }
}
#endif

int main(void)
{
    pause_at("ready");
    work();
    pause_at("done");
}

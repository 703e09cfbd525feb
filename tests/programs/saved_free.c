/* Keeps pointers to malloc and free from before the trace and from during it, and compares them. */
#include "harness.h"

static void (*volatile from_the_start)(void *) = free;
static void (*volatile before)(void *), (*volatile during)(void *);
static void *(*volatile allocate)(size_t);

NOINLINE static void call_directly(void)
{
    for (int i = 0; i < 1009; i++) {
        keep(malloc(1000));
        free(keep(malloc(3000)));
    }
}

int main(void)
{
    before = free;
    allocate = malloc;
    pause_at("ready");
    during = free;
    CHECK(from_the_start == free && before == free && allocate == malloc);
    call_directly();
    pause_at("done");
    CHECK(from_the_start == free && during == free);
    say("equal");
}

/* A library that allocates as soon as it is loaded. -DINNER renames its inner function. */
#include "harness.h"

#ifndef INNER
#define INNER plugin_inner
#endif

NOINLINE static void INNER(size_t size)
{
    keep(malloc(size));
}

void plugin_work(size_t size)
{
    INNER(size);
    NO_TAIL_CALL;
}

__attribute__((constructor)) static void plugin_start(void)
{
    keep(malloc(70010));
}

// Holds about 100 MB from each of several stacks, and frees much more. Argument: a plugin.
#include "harness.h"

#include <dlfcn.h>

void *kept[3][100000];

extern "C" {
NOINLINE void small_and_large_in_turn()
{
    for (int i = 0; i < 100000; i++)
        kept[0][i] = malloc(i % 2 ? 16 : 2032);
}

NOINLINE void by_new()
{
    for (int i = 0; i < 100000; i++)
        kept[1][i] = new char[1024];
}

NOINLINE void by_realloc()
{
    for (int i = 0; i < 100000; i++)
        kept[2][i] = reallocarray(keep(calloc(10, 10)), 4, 256);
}

NOINLINE void loses()
{
    for (int i = 0; i < 100000; i++)
        keep(calloc(1, 1024));
}

NOINLINE void churns(void release(void *))
{
    static void *batch[20000];

    for (int round = 0; round < 10; round++) {
        for (auto &block : batch)
            block = malloc(1500);
        for (auto &block : batch)
            release(block), block = nullptr;
    }
}
}

int main(int argc, char **argv)
{
    static void *volatile real_free = argc > 2 ? dlsym(RTLD_DEFAULT, "free") : nullptr;

    pause_at("ready");
    auto plugin_work = (void (*)(size_t))dlsym(dlopen(argv[1], RTLD_LAZY), "plugin_work");
    usleep(700000);
    for (int i = 0; i < 100000; i++)
        plugin_work(1024);
    small_and_large_in_turn();
    by_new();
    by_realloc();
    loses();
    churns(argc > 2 ? (void (*)(void *))real_free : [](void *block) { free(block); });
    scrub_stack();
    pause_at("done");
}

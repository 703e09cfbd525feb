// Every form of new and delete, and a bad_alloc that must be caught.
#include "harness.h"

#include <new>

struct alignas(128) Aligned {
    char bytes[256];
};

static volatile size_t huge = size_t(1) << 60;

#define LEAK(name, make, destroy)        \
    extern "C" NOINLINE void name()      \
    {                                    \
        for (int i = 0; i < 1009; i++) { \
            keep(make);                  \
            auto block = make;           \
            keep(block);                 \
            destroy;                     \
        }                                \
    }

LEAK(by_new, new long, delete block)
LEAK(by_new_array, new char[5000], delete[] block)
LEAK(by_nothrow, new (std::nothrow) char[70], delete[] block)
LEAK(by_aligned, new Aligned, delete block)
LEAK(by_unsized, operator new(33), operator delete(block))
LEAK(by_malloc, malloc(13), free(block))

extern "C" NOINLINE void after_a_throw()
{
    try {
        keep(new char[huge]);
        CHECK(!"a throw");
    } catch (const std::bad_alloc &) {
        keep(new char[77]);
    }
}

int main(int argc, char **)
{
    pause_at("ready");
    if (argc > 1)
        after_a_throw();
    by_new();
    by_new_array();
    by_nothrow();
    by_aligned();
    by_unsized();
    by_malloc();
    pause_at("done");
}

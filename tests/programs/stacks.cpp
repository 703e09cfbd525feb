// Allocates through each kind of frame. The size tells the blocks apart. Argument: a plugin.
#include "harness.h"

#include <alloca.h>
#include <csignal>
#include <dlfcn.h>
#include <thread>
#include <vector>

NOINLINE static void allocate(size_t size)
{
    keep(malloc(size));
}

static inline __attribute__((always_inline)) void inlined_helper(size_t size)
{
    allocate(size);
    NO_TAIL_CALL;
}

namespace queue {
struct Job {
    char text[70002];
};

NOINLINE void submit()
{
    keep(new Job);
}

NOINLINE void grow()
{
    (new std::vector<char>)->resize(70003);
    NO_TAIL_CALL;
}
} // namespace queue

static int compare(const void *, const void *)
{
    allocate(70004);
    return 0;
}

static void on_signal(int number)
{
    allocate(number == SIGUSR1 ? 70005 : 70006);
    NO_TAIL_CALL;
}

NOINLINE static void with_alloca(size_t size)
{
    keep(alloca(size));
    allocate(size);
    NO_TAIL_CALL;
}

NOINLINE static void with_realigned_stack(size_t size)
{
    alignas(256) char aligned[64];

    keep(aligned);
    keep(alloca(size % 100));
    with_alloca(size);
    NO_TAIL_CALL;
}

NOINLINE static void recurse(int levels, size_t size)
{
    levels ? recurse(levels - 1, size) : allocate(size);
    NO_TAIL_CALL;
}

[[noreturn]] NOINLINE static void never_returns()
{
    allocate(70012);
    pause_at("done");
    _exit(0);
}

NOINLINE static void ends_in_a_call()
{
    never_returns();
}

int main(int, char **argv)
{
    static char other_stack[65536];
    stack_t alternate = {other_stack, 0, sizeof other_stack};
    struct sigaction action = {};
    int pair[2] = {};

    pause_at("ready");
    inlined_helper(70001);
    queue::submit();
    queue::grow();
    qsort(pair, 2, sizeof *pair, compare);

    signal(SIGUSR1, on_signal);
    raise(SIGUSR1);
    action.sa_handler = on_signal;
    action.sa_flags = SA_ONSTACK;
    sigaltstack(&alternate, nullptr);
    sigaction(SIGUSR2, &action, nullptr);
    raise(SIGUSR2);

    with_realigned_stack(70007);
    std::thread([] { inlined_helper(70008); }).join();
    recurse(100, 70009);
    recurse(200, 60000);
    // The plugin's constructor allocates 70,010 bytes.
    ((void (*)(size_t))dlsym(dlopen(argv[1], RTLD_LAZY), "plugin_work"))(70011);
    ends_in_a_call();
}

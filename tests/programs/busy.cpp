// Allocates in every way, from threads, with forks, signals and exceptions, and checks all it gets.
// Each time that it is told to go on, it shows that it still works. Argument: a plugin.
#include "harness.h"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <dlfcn.h>
#include <malloc.h>
#include <new>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <thread>

static std::atomic<long> rounds;
static volatile size_t huge = size_t(1) << 60;

static void allocate(unsigned seed)
{
    for (char *slots[64] = {};; rounds++) {
        char *&slot = slots[rand_r(&seed) % 64];
        size_t size = 16 + rand_r(&seed) % 20000;

        CHECK(!slot || slot[0] == slot[15]);
        switch (rand_r(&seed) % 5) {
        case 0: slot = (char *)realloc(slot, size); break;
        case 1: free(slot); slot = (char *)calloc(size, 1); CHECK(!slot[size - 1]); break;
        case 2:
            free(slot);
            CHECK(!posix_memalign((void **)&slot, 256, size) && size_t(slot) % 256 == 0);
            break;
        default: free(slot); slot = (char *)malloc(size);
        }
        CHECK(malloc_usable_size(slot) >= size);
        memset(slot, seed, 16);
        void *aligned = operator new(size, std::align_val_t(512));
        CHECK(size_t(keep(aligned)) % 512 == 0);
        operator delete(aligned, size, std::align_val_t(512));
    }
}

static void fork_and_throw(const char *plugin)
{
    for (int status;; usleep(3000)) {
        if (fork() == 0)
            _exit(!keep(malloc(1 << 20)));
        CHECK(wait(&status) > 0 && status == 0);
        void *library = dlopen(plugin, RTLD_LAZY);
        CHECK(library && !dlclose(library));
        try {
            keep(new char[huge]);
            CHECK(!"a throw");
        } catch (const std::bad_alloc &) {
        }
    }
}

int main(int, char **argv)
{
    sigset_t alarm;

    // Only the main thread takes the signals, in the middle of its read.
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm, nullptr);
    std::thread(allocate, 1).detach();
    std::thread(fork_and_throw, argv[1]).detach();
    pthread_sigmask(SIG_UNBLOCK, &alarm, nullptr);
    signal(SIGALRM, [](int) { rounds++; });
    itimerval often = {{0, 1000}, {0, 1000}};
    setitimer(ITIMER_REAL, &often, nullptr);
    for (const char *word = "ready"; pause_at(word); word = "alive") {
        long before = rounds;

        while (rounds < before + 1000)
            ;
        pthread_sigmask(SIG_BLOCK, nullptr, &alarm);
        CHECK(!sigismember(&alarm, SIGALRM));
    }
    _exit(0);
}

/* A daemon that has run for a while: schedd JOBS LOST [LETTERS]. */
#include "harness.h"

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct Expression {
    virtual ~Expression() {}
    long value = 0;
};

static long letters = 40;

struct ClassAd {
    virtual ~ClassAd() {}
    std::string owner = std::string(letters, 'o');
    std::unique_ptr<Expression> requirements = std::make_unique<Expression>();
};

namespace net {
struct Request {
    virtual ~Request() {}
    char header[480] = {};
    char *path = strdup("/jobs/submit");
};

struct Session {
    virtual ~Session() {}
    std::shared_ptr<Session> peer;
};
}

struct Timer {
    virtual ~Timer() {}
    long due = 0;
};

std::map<long, ClassAd *> job_queue;
std::list<long> history;
std::unordered_map<long, long> owners;
std::deque<long> backlog;
std::vector<Timer> timers;
Timer *spare_timers;
void *large;

NOINLINE static void fill(long jobs)
{
    for (long i = 0; i < jobs; i++)
        job_queue[i] = new ClassAd;
    for (long i = 0; i < 307; i++)
        history.push_back(i);
    for (long i = 0; i < 401; i++)
        owners[i] = i;
    backlog.resize(64 * 10 + 1);
    timers.resize(13);
    spare_timers = new Timer[7];
    large = memset(malloc(1 << 20), 1, 1 << 20);
}

NOINLINE static void lose(long count)
{
    for (long i = 0; i < count; i++) {
        keep(new net::Request);
        auto first = std::make_shared<net::Session>();

        first->peer = std::make_shared<net::Session>();
        first->peer->peer = first;
    }
}

int main(int argc, char **argv)
{
    static void *volatile last;

    letters = argc > 3 ? atol(argv[3]) : letters;
    fill(atol(argv[1]));
    lose(atol(argv[2]));
    /* The top chunk's address is left in many places, and lies in the block before it. */
    last = malloc(5000);
    scrub_stack();
    pause_at("ready");
    /* The globals are never destroyed, so that valgrind sees what memtrace did. */
    _exit(0);
}

// A scheduler that has been running for a week. It keeps every job, and has lost each request that
// it refused. It takes 10,000 more jobs at each SIGUSR1.
#include <csignal>
#include <cstdio>
#include <map>
#include <string>

struct ClassAd {
    virtual ~ClassAd() = default;
    std::string command = std::string(300, 'x');
};

struct Request {
    virtual ~Request() = default;
    char body[490] = {};
};

std::map<long, ClassAd *> job_queue;

__attribute__((noipa)) static bool is_allowed(Request *)
{
    static long requests;

    return ++requests % 4;
}

static void serve(int count)
{
    while (count) {
        Request *request = new Request;

        if (!is_allowed(request))
            continue;
        job_queue.emplace(job_queue.size(), new ClassAd);
        delete request;
        count--;
    }
}

int main()
{
    sigset_t more;
    int number;

    sigemptyset(&more);
    sigaddset(&more, SIGUSR1);
    sigprocmask(SIG_BLOCK, &more, nullptr);
    serve(300000);
    puts("ready");
    fflush(stdout);
    while (!sigwait(&more, &number))
        serve(10000);
}

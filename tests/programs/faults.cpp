// One fault for each name: faults NAME. It works 100 times a second.
#include "harness.h"

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct Session {
    virtual ~Session() = default;
    std::function<void()> on_close;
    std::string peer = std::string(500, 'p');
};

struct Job {
    virtual ~Job() = default;
    std::string command = std::string(900, 'c');
};

std::unordered_map<long, std::unique_ptr<Job>> finished_jobs;
std::map<std::string, long> metrics;
std::vector<double> latencies;

NOINLINE void accept_client()
{
    auto session = std::make_shared<Session>();

    session->on_close = [session] {};
}

NOINLINE void finish_job(long id)
{
    finished_jobs[id] = std::make_unique<Job>();
}

NOINLINE void count_request(long id)
{
    metrics[std::string(600, 'm') + std::to_string(id)]++;
}

NOINLINE void record_latency()
{
    for (int i = 0; i < 2000; i++)
        latencies.push_back(i);
}

namespace core {
NOINLINE void parse_frame()
{
    keep(new char[999]());
}
} // namespace core

int main(int argc, char **argv)
{
    std::string how = argv[1];

    pause_at("ready");
    double start = seconds();
    for (long tick = 0;; tick++) {
        while (seconds() < start + tick / 100.0)
            usleep(3000);
        if (how == "cycle")
            accept_client();
        if (how == "jobs")
            finish_job(tick);
        if (how == "labels")
            count_request(tick);
        if (how == "vector")
            record_latency();
        if (how == "namespace")
            core::parse_frame();
        scrub_stack();
    }
}

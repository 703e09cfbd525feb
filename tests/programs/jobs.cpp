// Queues jobs, in two versions: jobs COUNT. With -DNEW each job costs 1,000 bytes more.
#include "harness.h"

#include <string>
#include <vector>

struct ClassAd {
    std::vector<char *> values;

    void Insert(size_t size)
    {
#ifdef NEW
        size += 1000;
#endif
        values.push_back(new char[size]);
    }
};

std::vector<ClassAd *> *queue;

static ClassAd *describe(int id)
{
    auto ad = new ClassAd;

    ad->Insert(200);
    keep(new std::string(100 + id % 2, 'x'));
    return ad;
}

static void submit(int id)
{
    (*queue)[id] = describe(id);
}

int main(int, char **argv)
{
    queue = new std::vector<ClassAd *>(atoi(argv[1]));
    for (size_t id = 0; id < queue->size(); id++)
        submit(id);
}

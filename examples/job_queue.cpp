// A scheduler that queues COUNT jobs and exits. Nothing leaks. With -DNEW_CLASSAD, each attribute
// keeps a parse buffer, and every job costs more.
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

class ClassAd {
    struct Attribute {
        std::string text;
        std::vector<char> parse_buffer;
    };
    std::map<std::string, Attribute> attributes;

public:
    void Insert(const std::string &name, const std::string &text)
    {
        Attribute &attribute = attributes[name];

        attribute.text = text;
#ifdef NEW_CLASSAD
        attribute.parse_buffer.resize(250);
#endif
    }
};

std::vector<ClassAd> *queue;

static void submit(ClassAd &job, int id)
{
    for (const char *name : {"Owner", "Cmd", "Requirements", "Environment"})
        job.Insert(name, "a value that belongs to job " + std::to_string(id));
}

int main(int, char **argv)
{
    queue = new std::vector<ClassAd>(atoi(argv[1]));
    for (size_t id = 0; id < queue->size(); id++)
        submit((*queue)[id], id);
}

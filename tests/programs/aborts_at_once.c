/* Its first child aborts before memtrace can have read a library, and has no standard error. */
#include "harness.h"

#include <sys/mman.h>
#include <sys/wait.h>

int main(int argc, char **argv)
{
    if (fork())
        return wait(NULL) < 0;
    close(2);
    if (argc > 1) {
        strcpy(mmap(NULL, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "not a message");
        abort();
    }

    void *block = malloc(24);

    free(keep(block));
    free(keep(block));
}

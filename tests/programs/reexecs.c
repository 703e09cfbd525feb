/* Execs itself without end: reexecs MICROSECONDS. It says "alive" for each line of input. */
#include "harness.h"

#include <poll.h>

int main(int argc, char **argv)
{
    if (argc == 2)
        say("ready");
    keep(malloc(10));
    usleep(atoi(argv[1]));
    if (poll(&(struct pollfd){0, POLLIN}, 1, 0)) {
        if (read(0, &(char){0}, 1) < 1)
            return 0;
        say("alive");
    }
    execl(argv[0], argv[0], argv[1], "again", NULL);
}

/* Loses 64 KiB every 10 ms, and then ends as it is told: grower SECONDS kill|exec. */
#include "harness.h"

#include <signal.h>

#define BLOCK_BYTES 65536

NOINLINE static void handle(void)
{
    keep(memset(malloc(BLOCK_BYTES), 1, BLOCK_BYTES));
}

int main(int argc, char **argv)
{
    if (argc == 1)
        return !pause_at("reloaded");
    pause_at("ready");
    for (int i = 0; i < atof(argv[1]) * 100; i++) {
        handle();
        usleep(10000);
    }
    if (!strcmp(argv[2], "exec"))
        execl(argv[0], argv[0], NULL);
    raise(SIGKILL);
}

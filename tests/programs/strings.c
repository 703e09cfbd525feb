/* Some allocators have a strdup and a strndup of their own. */
#include "harness.h"

static char text[100001];

NOINLINE static void whole(void)
{
    keep(strdup(text));
    free(keep(strdup(text)));
}

NOINLINE static void in_part(void)
{
    keep(strndup(text, 40));
    free(keep(strndup(text, 40)));
}

int main(void)
{
    memset(text, 'x', sizeof text - 1);
    pause_at("ready");
    /* --fast never samples the first call of a thread. */
    free(keep(malloc(1)));
    for (int i = 0; i < 101; i++) {
        whole();
        in_part();
    }
    pause_at("done");
}

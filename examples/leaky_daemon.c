/* A daemon that grows slowly. It handles 200 requests a second and forgets to free a copy of each
 * failed one's name. Its cache levels off, and its buffers are freed: neither is a leak.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))
#define CACHE_SLOTS 64

static char *cache[CACHE_SLOTS];
static volatile size_t logged;

NOINLINE static void remember_reply(unsigned request, const char *reply)
{
    char **slot = &cache[request % CACHE_SLOTS];

    free(*slot);
    *slot = malloc(1024);
    strcpy(*slot, reply);
}

NOINLINE static void report_failure(const char *description)
{
    char *volatile copy = strdup(description);

    logged += strlen(copy);
}

NOINLINE static void handle_request(unsigned request)
{
    char *buffer = malloc(4096);

    snprintf(buffer, 4096, "monitor of resource %-200u", request);
    if (request % 2)
        report_failure(buffer);
    else
        remember_reply(request / 2, buffer);
    free(buffer);
}

int main(void)
{
    for (unsigned request = 0;; request++) {
        handle_request(request);
        usleep(5000);
    }
}

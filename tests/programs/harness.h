/* What the test programs share. None of it allocates, so their totals are their own. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
#define NO_TAIL_CALL __asm__ volatile("" ::: "memory")
#define CHECK(condition) ((condition) ? (void)0 : (say("failed: " #condition), _exit(9)))

/* Stops the compiler from removing an allocation. */
static inline void *keep(void *block)
{
    __asm__ volatile("" : "+r"(block)::"memory");
    return block;
}

static inline void say(const char *word)
{
    char line[256];

    if (write(1, line, snprintf(line, sizeof line, "%s\n", word)) < 0)
        _exit(8);
}

static inline void say_number(double number)
{
    char text[32];

    snprintf(text, sizeof text, "%.1f", number);
    say(text);
}

/* Says a word, and waits for the test's answer. Returns 0 when there will be no more. */
static inline int pause_at(const char *word)
{
    char answer;

    say(word);
    return read(0, &answer, 1) == 1;
}

/* Overwrites the stale pointers that earlier calls left below the stack pointer. */
NOINLINE static void scrub_stack(void)
{
    char area[16384];

    memset(area, 0, sizeof area);
    keep(area);
}

static inline double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

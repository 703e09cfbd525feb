/* Calls each function of exits.S 101 times, and prints its first block: exits early|late. */
#include "harness.h"

typedef void *Take(size_t);
Take straight, by_copy, by_offset, from_stack, stored_late, with_frame, computed, by_tail_call,
    by_memset, by_switch, by_hook, hooked;
void set_hook(Take *);

int main(int argc, char **argv)
{
    Take *all[] = {straight, by_copy,      by_offset, from_stack, stored_late, with_frame,
                   computed, by_tail_call, by_memset, by_switch,  by_hook};

    if (!strcmp(argv[1], "early"))
        set_hook(hooked);
    pause_at("ready");
    set_hook(hooked);
    for (int which = 0; which < sizeof all / sizeof *all; which++)
        for (int i = 0; i < 101; i++)
            keep(all[which](32));
    pause_at("done");
}

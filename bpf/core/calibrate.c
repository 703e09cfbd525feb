/* A program that only counts, for timing the traps that lead to it. */

#include "kernel.h"

BPF_ARRAY(hits, u64, 1);

int on_hit(struct pt_regs *registers)
{
    u32 zero = 0;
    u64 *count = hits.lookup(&zero);

    if (count)
        ADD(*count, 1);
    return 0;
}

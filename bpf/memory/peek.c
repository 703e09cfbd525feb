/* Lets Python read the kernel's memory, where a process's pipes, sockets and rings are. */

#include "kernel.h"
#include "shared.h"

struct peek {
    u8 bytes[PEEK_BYTES];
};

BPF_F_TABLE("array", u32, struct peek, peeked, 1, BPF_F_MMAPABLE);

/* Copies args[1] bytes from the address args[0]. */
int query_bytes(struct bpf_raw_tracepoint_args *context)
{
    u32 zero = 0;
    struct peek *copy = peeked.lookup(&zero);
    u64 size = context->args[1];

    CLAMP(size, PEEK_BYTES);
    return copy && !bpf_probe_read_kernel(copy->bytes, size, (void *)context->args[0]);
}

/* Copies the address of the task whose /proc folder is open as args[0]. */
int query_task_address(struct bpf_raw_tracepoint_args *context)
{
    u32 zero = 0;
    u64 *copy = (u64 *)peeked.lookup(&zero), task = task_of_folder(context->args[0]);

    if (!copy || !task)
        return 0;
    *copy = task;
    return 1;
}

/* `rss --stacks`: notes which stack touched each page first. Python asks later which remain. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "blocks/blocks.c"
#include "core/processes.c"
#include "stacks/unwind.c"

/* The state of a walk. */
struct page_fault {
    u64 page;
    u64 access;
};

static __always_inline void note_fault(struct bpf_raw_tracepoint_args *context)
{
    struct page_fault fault = {context->args[0] & ~(PAGE_SIZE - 1ULL), access_of(context->args[2])};
    if (fault.page < USER_ADDRESS_END && current_process() && recording())
        walk_current_thread(context, &fault, sizeof fault);
}

int on_page_fault_user(struct bpf_raw_tracepoint_args *context)
{
    note_fault(context);
    return 0;
}

/* As when read() fills a new buffer. With faults disabled, as in a BPF helper, none comes in. */
int on_page_fault_kernel(struct bpf_raw_tracepoint_args *context)
{
    /* The read of this count disables faults once itself. */
    if (read_u32(bpf_get_current_task() + OFFSET_task_struct__pagefault_disabled) <= 1)
        note_fault(context);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();
    struct process *process = current_process();
    struct heap_usage *used;

    if (!walk || !process || !(used = usage_of(process->mm_id)))
        return 0;

    struct page_fault *fault = WALK_STATE(struct page_fault, walk);
    struct block_key key = {fault->page, process->mm_id};
    u64 written = fault->access == ACCESS_WRITE ? PAGE_SIZE : 0;
    struct block block = {written, bpf_ktime_get_ns(), find_origin(walk, key.mm_id, 0)};

    add_block(used, &key, &block);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();

    if (process)
        announce_exec(process);
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *context)
{
    forget_thread(current_process());
    return 0;
}

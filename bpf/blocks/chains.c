/* The probe on GLib's g_slice_free_chain_with_offset, which frees a whole linked list. */

#include "kernel.h"
#include "shared.h"
#include "blocks/blocks.c"
#include "blocks/heap.c"
#include "core/events.c"
#include "core/processes.c"

/* The verifier of Linux 6.1 follows at most 8,192 branches in a row. With the 32 tail calls that
 * the kernel allows, this bounds the list at 16,384 links.
 */
#define LINKS_PER_CALL 512

BPF_PROG_ARRAY(chains, 1);

int free_chain(struct pt_regs *registers)
{
    struct process *process = current_process();
    struct pending_call *call = current_call();
    struct heap_usage *used;

    if (!process || !call || !(used = usage_of(process->mm_id)))
        return 0;

    struct block_key key = {.mm_id = process->mm_id};
    struct block removed;

#pragma nounroll
    for (int i = 0; i < LINKS_PER_CALL; i++) {
        key.address = call->chain_next;
        if (!key.address)
            return 0;
        ADD(used->frees, 1);
        remove_block(used, &key, &removed);
        bpf_probe_read_user(&call->chain_next, 8, (void *)(key.address + call->chain_offset));
    }
    chains.call(registers, 0);
    /* The rest stays in the table, so nothing may be called lost. */
    COUNT_DROP(dropped_events);
    return 0;
}

/* The site's count is the offset of the link to the next block. */
int on_free_chain(struct pt_regs *registers)
{
    struct probe_site site = COOKIE(struct probe_site, registers);
    struct process *process = current_process();
    struct pending_call *call = process && is_in_force(process, site) ? current_call() : NULL;

    if (call) {
        call->chain_next = argument(registers, site.block_register, 0);
        call->chain_offset = argument(registers, site.count_register, 0);
        chains.call(registers, 0);
    }
    return 0;
}

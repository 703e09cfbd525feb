/* Saving a walk that met a module with no table yet, so that Python can replay it.
 *
 * The target is not held while Python reads the module, and may be gone by then. So this sends
 * all that the rest of the walk needs: the process's code mappings and a copy of its stack.
 */

#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/mappings.c"
#include "stacks/unwind.c"

#define MAPPINGS_PER_CALL 32
#define MAX_DEFERRAL_CALLS 21
#define MAX_STACK_PAGES 32

/* Returns false if the ring is full. */
static __always_inline bool send_some_mappings(struct walk *walk)
{
    struct mapping_event found = {.event = new_event(EVENT_MAPPING)};

#pragma nounroll
    for (int i = 0; i < MAPPINGS_PER_CALL && walk->stack.next_mapping; i++) {
        u64 last, vma = search_vmas(walk->mm, walk->stack.next_mapping, &last);

        walk->stack.next_mapping = last + 1;
        if (!holds_code(vma))
            continue;
        describe_vma(walk->mm, vma, &found.mapping);
        if (!try_send(&found, sizeof found, SOON))
            return false;
    }
    return true;
}

static __always_inline bool send_stack_pages(struct walk *walk)
{
    struct event event = new_event(EVENT_STACK_PAGE);
    u64 sp = walk->stack.cursor.sp, last;
    /* After an overflow, the stack pointer is below the stack. The gap ends where that starts. */
    u64 vma = search_vmas(walk->mm, sp, &last);

    if (!vma || !(read_u64(vma + OFFSET_vm_area_struct__vm_flags) & VM_WRITE)) {
        sp = last + 1;
        search_vmas(walk->mm, sp, &last);
    }

    /* A register that is still on the stack was saved below the stack pointer. */
    load_register(walk, &walk->stack.cursor.fp);
    load_register(walk, &walk->stack.cursor.base);
#pragma nounroll
    for (u64 i = 0; i < MAX_STACK_PAGES; i++) {
        u64 address = (sp & ~(PAGE_SIZE - 1ULL)) + i * PAGE_SIZE;

        if (address > last)
            break;
        struct stack_page_event *page = events.ringbuf_reserve(sizeof(struct stack_page_event));
        if (!page)
            return false;
        page->event = event;
        page->address = address;
        /* A page that the thread never touched fails, and reads as zeros. */
        bpf_probe_read_user(page->bytes, PAGE_SIZE, (void *)address);
        events.ringbuf_submit(page, SOON);
    }
    return true;
}

int defer_walk(void *context)
{
    struct walk *walk = current_walk();
    struct settings *settings = get_settings();
    struct counters *counters = get_counters();

    if (!walk || !settings || !counters)
        return 0;
    if (!walk->deferral_calls) {
        struct event start = new_event(EVENT_DEFERRAL_START);

        if (counters->deferred_walks - settings->replayed_walks >= MAX_PENDING_REPLAYS ||
            !try_send(&start, sizeof start, SOON))
            goto cut;
        walk->stack.next_mapping = PAGE_SIZE;
    }
    if (!send_some_mappings(walk))
        goto cut;
    if (++walk->deferral_calls < MAX_DEFERRAL_CALLS && walk->stack.next_mapping)
        go_to_stage(context, STAGE_DEFER);
    if (!send_stack_pages(walk))
        goto cut;

    /* The rest of the stack is unknown, so this walk cannot share its id with any other. */
    u64 partial_id = walk->stack.id;
    walk->stack.id = mix(mix(partial_id, bpf_get_current_pid_tgid()), bpf_ktime_get_ns());
    walk->stack.end = END_DEFERRED;
    ADD(counters->deferred_walks, 1);
    if (send_frames(walk, EVENT_DEFERRED_STACK, NOW)) {
        go_to_stage(context, STAGE_WALKED);
        return 0;
    }
    ADD(counters->deferred_walks, -1);
    walk->stack.id = partial_id;
cut:
    end_walk(context, walk, END_STILL_LOADING);
    return 0;
}

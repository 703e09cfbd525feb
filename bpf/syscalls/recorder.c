/* The system call recorder. Python's table of plans says what to save of each call.
 *
 * Every process on the host runs these programs as far as current_process(), so that comes first.
 */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/processes.c"
#include "syscalls/call_data.c"

#define MAX_ERRNO 4095

struct thread {
    u64 calls;
    /* The arguments whose memory could not be read on entry, one bit each. */
    u64 unread;
    u64 phase;
    u64 last_call;
    u64 samples;
    u64 is_walking;
    /* Its last mmap: the address, the size, and which of its calls that was. */
    u64 mapped;
    u64 mapped_bytes;
    u64 mapped_at;
    struct call_in_progress current;
};

BPF_F_TABLE("array", u32, struct plan, plans, MAX_CALL_NUMBER, BPF_F_MMAPABLE);
BPF_F_TABLE("hash", u32, struct thread, threads, CAPACITY(65536, 4096), ON_DEMAND);
BPF_ARRAY(blank_thread, struct thread, 1);

static __always_inline struct thread *known_thread(void)
{
    u32 tid = bpf_get_current_pid_tgid();

    return threads.lookup(&tid);
}

static __always_inline struct thread *current_thread(void)
{
    struct thread *thread = known_thread();

    if (!thread) {
        u32 tid = bpf_get_current_pid_tgid(), zero = 0;
        struct thread *blank = blank_thread.lookup(&zero);

        if (blank)
            threads.update(&tid, blank);
        thread = known_thread();
        if (!thread) {
            COUNT_DROP(dropped_events);
            return NULL;
        }
        thread->current.call.event = new_event(EVENT_CALL);
    }
    return thread;
}

/* The compiler would test both pointers at once with an `or`, which the verifier refuses. */
static __always_inline bool is_untraced(struct process *process, struct thread *thread)
{
    if (process)
        return false;
    OPAQUE(thread);
    return !thread;
}

static __always_inline bool has_failed(struct call *call)
{
    return (u64)call->result >= (u64)-MAX_ERRNO;
}

/* The last plan is for the calls that the table cannot know. */
static __always_inline struct plan *plan_of(struct call *call)
{
    u32 number = call->is_32_bit ? MAX_CALL_NUMBER - 1 : MIN(call->number, MAX_CALL_NUMBER - 1);

    return plans.lookup(&number);
}

static __always_inline u64 call_size(struct call *call)
{
    u64 length = call->length;

    CLAMP(length, CALL_DATA);
    return offsetof(struct call, data) + length;
}

static __always_inline u64 size_to_fetch(struct call *call, struct fetch *fetch)
{
    u64 position = fetch->count_argument, count = 0;

    if (fetch->kind == FETCH_OUT_BY_RESULT)
        count = call->result;
    else if (position >= 6)
        return fetch->size;
    else if (fetch->kind == FETCH_OUT_BY_POINTER)
        bpf_probe_read_user(&count, 4, (void *)call->arguments[position]);
    else
        count = (u32)call->arguments[position];
    return MIN(count * fetch->unit, fetch->size);
}

static __always_inline bool save_input(struct call *call, struct fetch *fetch, u8 slot, u64 value)
{
    if (fetch->kind == FETCH_STRING)
        return save_string(call, slot, value, MAX_STRING);
    if (fetch->kind == FETCH_IN || fetch->kind == FETCH_IN_OUT)
        return save_bytes(call, slot, ITEM_BEFORE, value, size_to_fetch(call, fetch));
    return true;
}

static __always_inline void begin_call(struct thread *thread, u64 registers)
{
    struct call *call = &thread->current.call;

    call->number = read_call_arguments(registers, call->arguments);
    call->is_32_bit = in_32_bit_call(bpf_get_current_task());
    call->state = CALL_RUNNING;
    call->length = call->result = call->stack = call->duration = call->start = 0;
    thread->unread = 0;
}

int on_call_entry(struct bpf_raw_tracepoint_args *context)
{
    if (!current_process() || !recording())
        return 0;

    struct thread *thread = current_thread();
    if (!thread)
        return 0;
    begin_call(thread, context->args[0]);

    struct call *call = &thread->current.call;
    struct plan *plan = plan_of(call);
    if (!plan)
        return 0;
#pragma nounroll
    for (u64 slot = 0; slot < 6; slot++) {
        struct fetch *fetch = &plan->arguments[slot];
        u64 value = call->arguments[slot];

        if (fetch->kind == FETCH_DESCRIPTOR)
            save_descriptor(call, slot, value);
        else if (!save_list(call, fetch, slot, value) ||
                 (value && !save_input(call, fetch, slot, value)))
            thread->unread |= 1 << slot;
    }
    call->start = bpf_ktime_get_ns();
    return 0;
}

static __always_inline void save_results(struct thread *thread, struct plan *plan)
{
    struct call *call = &thread->current.call;
    u32 made[2] = {call->result, -1};
    u64 first_slot = plan->returns_descriptor && !has_failed(call) ? SLOT_RESULT : 0;

#pragma nounroll
    for (u64 slot = 0; slot < 6; slot++) {
        struct fetch *fetch = &plan->arguments[slot];
        u64 value = call->arguments[slot];

        if (fetch->kind == FETCH_NOTHING || !value)
            continue;
        if (thread->unread >> slot & 1)
            save_input(call, fetch, slot, value);
        if (fetch->kind >= FETCH_IN_OUT && !has_failed(call))
            save_bytes(call, slot, ITEM_AFTER, value, size_to_fetch(call, fetch));
        if (fetch->kind == FETCH_DESCRIPTOR_PAIR && !has_failed(call) &&
            !bpf_probe_read_user(made, sizeof made, (void *)value))
            first_slot = SLOT_PAIR;
    }
    OPAQUE(first_slot);
#pragma nounroll
    for (u64 i = 0; i < 2 && first_slot; i++)
        save_descriptor(call, first_slot + i, made[i]);
}

/* For sys_exit. Returns the thread, with its call complete, or NULL if the call is not recorded. */
static __always_inline struct thread *record_return(struct bpf_raw_tracepoint_args *context)
{
    struct thread *thread = recording() ? current_thread() : NULL;
    if (!thread)
        return NULL;

    struct call *call = &thread->current.call;
    if (call->state != CALL_RUNNING) {
        /* A new task returns 0 from a call that it never made, and so does a held command. */
        if (!context->args[1] && !thread->calls && is_start_of_task(context->args[0]))
            return NULL;
        /* The call began before tracing did. Its arguments are still in their registers. */
        begin_call(thread, context->args[0]);
        thread->unread = ~0;
    }
    call->duration = call->start ? bpf_ktime_get_ns() - call->start : 0;
    call->result = context->args[1];
    call->state = CALL_RETURNED;
    call->sequence = thread->calls++;
    if (call->number == CALL_MMAP) {
        thread->mapped = call->result;
        thread->mapped_bytes = call->arguments[1];
        thread->mapped_at = call->sequence;
    }

    struct plan *plan = plan_of(call);
    if (!plan || plan->is_skipped)
        return NULL;
    save_results(thread, plan);
    return thread;
}

/* For sched_process_exec. The old memory is gone, so what was unread comes from the new. */
static __always_inline void record_exec(u32 old_tid, u64 binary)
{
    u32 tid = bpf_get_current_pid_tgid();
    struct thread *thread = threads.lookup(&old_tid);

    /* A thread that execs takes over the id of the main thread. */
    if (thread && tid != old_tid) {
        threads.update(&tid, thread);
        threads.delete(&old_tid);
        thread = known_thread();
    }
    if (!thread)
        return;

    struct call *call = &thread->current.call;
    u64 unread = call->number == CALL_EXECVE ? thread->unread : 0, mm = current_mm();
    struct item *item = open_item(call, 0, ITEM_BEFORE);

    call->event = new_event(EVENT_CALL);
    thread->unread = 0;
    if (unread & 1 && item) {
        void *path = (void *)read_u64(binary + OFFSET_linux_binprm__filename);
        long length = bpf_probe_read_kernel_str(item + 1, MAX_STRING, path);

        if (length > 0)
            close_item(call, item, length);
    }
    /* The new stack starts with the number of arguments, and then their list. */
    struct plan *plan = plan_of(call);

    if (unread & 2 && plan)
        save_list(call, &plan->arguments[1], 1, read_u64(mm + OFFSET_mm_struct__start_stack) + 8);
}

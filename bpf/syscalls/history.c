/* Each thread's last calls, and which calls the children that came to no harm have made. */

#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/processes.c"
#include "syscalls/recorder.c"

struct history_key {
    u32 tid;
    u32 slot;
};

BPF_F_TABLE("hash", struct history_key, struct call, history, CAPACITY(1 << 19, 1 << 15),
            ON_DEMAND);
/* Keys are the steps of healthy children, and their phases, with how many children passed one. */
BPF_HASH(healthy, u64, u64, 32768);

/* A child is compared with those that ran the same program, or that had not exec'd either. */
static __always_inline u64 phase_of(struct process *process)
{
    u64 name[TASK_NAME / 8] = {0};

    if (process->lineage.has_execed)
        bpf_get_current_comm(name, sizeof name);
    return mix(mix(1, name[0]), name[1]);
}

static __always_inline u64 *mark_healthy(u64 key)
{
    u64 zero = 0;

    return healthy.lookup_or_try_init(&key, &zero);
}

static __always_inline void count_healthy_child(u64 phase)
{
    u64 *children = mark_healthy(phase);

    if (children)
        ADD(*children, 1);
}

int on_call_return(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    struct thread *thread = process ? record_return(context) : NULL;
    if (!thread)
        return 0;
    struct call *call = &thread->current.call;
    struct history_key key = {bpf_get_current_pid_tgid(), call->sequence % HISTORY};
    struct call *oldest = history.lookup(&key);
    u64 this_call = (call->number + 1) * 2 + has_failed(call);

    if (process->lineage.generation) {
        thread->phase = thread->phase ?: phase_of(process);
        call->step = mix(mix(thread->phase, thread->last_call), this_call);
        thread->last_call = this_call;
        /* The child has outlived that call by a whole history. */
        if (oldest)
            mark_healthy(oldest->step);
    }
    if (oldest)
        bpf_probe_read_kernel(oldest, call_size(call), call);
    else if (history.update(&key, call))
        COUNT_DROP(dropped_events);
    return 0;
}

enum history_action { SEND_CALLS = 1, MARK_CALLS_HEALTHY = 2, FORGET_CALLS = 4 };

static __always_inline void visit_history(u32 tid, struct thread *thread, u32 actions)
{
#pragma nounroll
    for (u32 slot = 0; slot < HISTORY && slot < thread->calls; slot++) {
        struct history_key key = {tid, slot};
        struct call *call = history.lookup(&key);

        if (!call)
            continue;
        if (actions & SEND_CALLS)
            send(call, call_size(call), SOON);
        if (actions & MARK_CALLS_HEALTHY)
            mark_healthy(call->step);
        if (actions & FORGET_CALLS)
            history.delete(&key);
    }
}

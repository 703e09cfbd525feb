/* `syscalls`: sends calls to Python, adds them up, and finds descriptors that are closed twice. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/family.c"
#include "core/processes.c"
#include "stacks/known_stacks.c"
#include "stacks/unwind.c"
#include "syscalls/recorder.c"

#define EBADF 9

/* The state of a walk. Every close is walked, whether or not the user wants to see it. */
struct call_walk {
    u64 is_wanted;
};

struct open_descriptor {
    u64 mm_id;
    u64 number;
};

BPF_TABLE("percpu_hash", struct call_kind, struct call_totals, totals, 4096);
BPF_TABLE("lru_hash", struct open_descriptor, u64, last_closes, 16384);
BPF_HASH(bad_closes, struct bad_close, u64, 4096);

static __always_inline bool is_wanted(struct call *call)
{
    struct settings *settings = get_settings();
    struct plan *plan = plan_of(call);

    return settings && plan && !plan->is_skipped && (!settings->only_failed || has_failed(call));
}

static __always_inline void send_call(struct call *call)
{
    struct settings *settings = get_settings();

    if (settings && settings->streams_calls)
        send(call, call_size(call), SOON);
}

static __always_inline void count_call(struct call *call)
{
    struct call_kind kind = {call->number, call->is_32_bit, has_failed(call) ? -call->result : 0};
    struct call_totals blank = {0};
    struct call_totals *sum = totals.lookup_or_try_init(&kind, &blank);

    if (!sum) {
        COUNT_DROP(dropped_events);
        return;
    }
    ADD(sum->count, 1);
    ADD(sum->nanoseconds, call->duration);
}

static __always_inline bool is_close(struct call *call)
{
    return call->number == CALL_CLOSE && !call->is_32_bit;
}

static __always_inline void check_close(struct process *process, struct call *call)
{
    struct open_descriptor closed = {process->mm_id, (u32)call->arguments[0]};
    u64 stack = call->stack, zero = 0;

    /* Whatever other error close reports, the descriptor is gone. */
    if (call->result != -EBADF) {
        last_closes.update(&closed, &stack);
        return;
    }

    u64 *first = last_closes.lookup(&closed);
    struct bad_close bad = {0, stack, process->lineage.root, -1};

    if (first) {
        bad.first = *first;
        bad.descriptor = closed.number;
    }

    u64 *count = bad_closes.lookup_or_try_init(&bad, &zero);
    if (count)
        ADD(*count, 1);
    else
        COUNT_DROP(dropped_events);
}

int on_call_return(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    struct thread *thread = process ? record_return(context) : NULL;
    if (!thread)
        return 0;
    struct call *call = &thread->current.call;
    struct settings *settings = get_settings();
    bool wanted = is_wanted(call);
    struct call_walk state = {wanted};

    if (wanted)
        count_call(call);
    if (is_close(call) || (wanted && settings && settings->streams_stacks))
        walk_current_thread(context, &state, sizeof state);
    if (wanted)
        send_call(call);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();
    struct process *process = current_process();
    struct thread *thread = known_thread();

    if (!walk || !process || !thread)
        return 0;

    struct call *call = &thread->current.call;
    call->stack = publish_once(walk);
    if (is_close(call))
        check_close(process, call);
    if (WALK_STATE(struct call_walk, walk)->is_wanted)
        send_call(call);
    return 0;
}

/* Sends what is not a call, but belongs among them. */
static __always_inline void send_remark(u16 state, u32 number, u64 detail)
{
    struct settings *settings = get_settings();
    u64 header[offsetof(struct call, data) / 8] = {0};
    struct call *remark = (void *)header;

    if (!settings || !settings->streams_calls || settings->only_failed)
        return;
    remark->event = new_event(EVENT_CALL);
    remark->start = bpf_ktime_get_ns();
    remark->state = state;
    remark->number = number;
    bpf_probe_read_kernel(remark->arguments, sizeof remark->arguments, (void *)detail);
    send(header, sizeof header, SOON);
}

int on_signal(struct bpf_raw_tracepoint_args *context)
{
    /* With no siginfo, this is the kernel ending the other threads of a process that exits. */
    if (current_process() && recording() && context->args[1])
        send_remark(CALL_SIGNAL, context->args[0], context->args[1]);
    return 0;
}

int on_fork(struct bpf_raw_tracepoint_args *context)
{
    struct process *parent = current_process();

    if (parent)
        follow_fork(parent, context->args[1]);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();

    if (process) {
        enter_program(process);
        record_exec(context->args[1], context->args[2]);
    }
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    struct thread *thread = known_thread();
    u32 tid = bpf_get_current_pid_tgid();

    if (is_untraced(process, thread))
        return 0;
    if (thread && thread->current.call.state == CALL_RUNNING && is_wanted(&thread->current.call)) {
        count_call(&thread->current.call);
        send_call(&thread->current.call);
    }
    if (recording())
        send_remark(CALL_EXIT, read_u32(context->args[0] + OFFSET_task_struct__exit_code), 0);
    threads.delete(&tid);
    forget_thread(process);
    return 0;
}

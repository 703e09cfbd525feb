/* `forkcrash` and `spin`: reports each crash, and samples the threads that Python picks. */

#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/family.c"
#include "core/processes.c"
#include "stacks/known_stacks.c"
#include "stacks/unwind.c"
#include "syscalls/faults.c"
#include "syscalls/history.c"
#include "syscalls/recorder.c"

#define SAMPLES_PER_HISTORY 12

enum occasion { FOR_FORK, FOR_HANDLED_FAULT, FOR_CRASH, FOR_SAMPLE };

/* The state of a walk. */
struct walk_request {
    u64 occasion;
    /* At a fork: the child's global pid. */
    u64 child;
};

static __always_inline void set_walking(bool is_walking)
{
    struct thread *thread = known_thread();

    if (thread)
        thread->is_walking = is_walking;
}

/* A sample can interrupt a walk of the same thread, and must then leave it alone. */
static __always_inline void walk_for(void *context, enum occasion occasion, u32 child)
{
    struct walk_request request = {occasion, child};
    set_walking(true);
    walk_current_thread(context, &request, sizeof request);
    set_walking(false);
}

/* Python takes such a stack out of its table, so the id must be this event's alone. */
static __always_inline u64 publish_for_one_use(struct walk *walk)
{
    u64 occasion = WALK_STATE(struct walk_request, walk)->occasion;
    if (walk->stack.end != END_DEFERRED)
        walk->stack.id = mix(mix(walk->stack.id, bpf_get_current_pid_tgid()), occasion);
    if (publish_stack(walk))
        return walk->stack.id;
    COUNT_DROP(dropped_stacks);
    return 0;
}

static __always_inline void send_crash(struct walk *walk)
{
    struct process *process = current_process();
    struct signals *received = known_signals();
    struct thread *thread = known_thread();

    if (!process || !received)
        return;
    if (thread)
        visit_history(bpf_get_current_pid_tgid(), thread, SEND_CALLS);
    if (walk)
        received->fatal.stack = publish_for_one_use(walk);

    struct crash_event *crash = events.ringbuf_reserve(sizeof(struct crash_event));
    if (!crash) {
        COUNT_DROP(dropped_events);
        return;
    }
    crash->event = new_event(EVENT_CRASH);
    crash->lineage = process->lineage;
    crash->phase = thread && thread->phase ? thread->phase : phase_of(process);
    crash->fatal = received->fatal;
    crash->handled = received->handled;
    crash->message[0] = 0;
    bpf_get_current_comm(&crash->name, TASK_NAME);
    if (walk && crash->fatal.signal == SIGABRT)
        read_abort_message(crash, walk, received->likely_message);
    events.ringbuf_submit(crash, NOW);
}

static __always_inline void send_sample(struct walk *walk)
{
    struct thread *thread = known_thread();
    struct signals *received = known_signals();

    if (!thread)
        return;

    struct sample_event sample = {
        .event = new_event(EVENT_SAMPLE),
        .time = bpf_ktime_get_ns(),
        .stack = publish_for_one_use(walk),
        .calls = thread->calls,
        .blocked = read_u64(bpf_get_current_task() + OFFSET_task_struct__blocked),
    };

    if (received)
        sample.handled = received->handled;
    if (++thread->samples % SAMPLES_PER_HISTORY == 0)
        visit_history(bpf_get_current_pid_tgid(), thread, SEND_CALLS);
    send(&sample, sizeof sample, SOON);
}

int walked(void *context)
{
    struct walk *walk = current_walk();

    if (!walk)
        return 0;
    struct walk_request *request = WALK_STATE(struct walk_request, walk);
    if (request->occasion == FOR_FORK) {
        u32 pid = request->child;
        struct process *child = processes.lookup(&pid);

        if (child)
            child->lineage.fork_stack = publish_once(walk);
    } else if (request->occasion == FOR_HANDLED_FAULT) {
        struct signals *received = known_signals();

        if (received)
            received->handled.stack = publish_once(walk);
    } else if (request->occasion == FOR_CRASH) {
        send_crash(walk);
    } else {
        send_sample(walk);
    }
    set_walking(false);
    return 0;
}

int on_sample(void *context)
{
    struct thread *thread = current_process() ? current_thread() : NULL;

    if (thread && !thread->is_walking)
        walk_for(context, FOR_SAMPLE, 0);
    return 0;
}

int on_signal(struct bpf_raw_tracepoint_args *context)
{
    u32 number = context->args[0];

    if (!is_crash_signal(number) || !current_process() || !recording())
        return 0;

    u64 handler =
        read_u64(context->args[2] + OFFSET_k_sigaction__sa + OFFSET_sigaction__sa_handler);
    struct signals *received = signals_of(bpf_get_current_pid_tgid() >> 32);
    bool is_fatal = handler == SIG_DFL;

    /* Of threads that crash together, the first one speaks for the process. */
    if (!received || received->fatal.signal || handler == SIG_IGN || (is_fatal && is_unkillable()))
        return 0;
    if (number == SIGABRT)
        note_likely_message(received);
    if (describe_fault(is_fatal ? &received->fatal : &received->handled, number, context->args[1],
                       &received->sender))
        walk_for(context, is_fatal ? FOR_CRASH : FOR_HANDLED_FAULT, 0);
    if (is_fatal)
        send_crash(NULL);
    return 0;
}

int on_fork(struct bpf_raw_tracepoint_args *context)
{
    struct process *parent = current_process();
    u32 child = parent ? follow_fork(parent, context->args[1]) : 0;

    if (child)
        walk_for(context, FOR_FORK, child);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    u32 old_tid = context->args[1];
    struct thread *thread = threads.lookup(&old_tid);

    if (!process) {
        adopt_if_awaited();
        return 0;
    }
    if (thread) {
        bool has_moved = old_tid != (u32)bpf_get_current_pid_tgid();

        if (process->lineage.generation)
            count_healthy_child(thread->phase ?: phase_of(process));
        visit_history(old_tid, thread, MARK_CALLS_HEALTHY | (has_moved ? FORGET_CALLS : 0));
        thread->phase = thread->last_call = 0;
    }
    forget_signals();
    enter_program(process);
    record_exec(old_tid, context->args[2]);
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    struct thread *thread = known_thread();
    u32 tid = bpf_get_current_pid_tgid();

    if (is_untraced(process, thread))
        return 0;

    bool is_healthy = !(read_u32(context->args[0] + OFFSET_task_struct__exit_code) & 0x7f);
    if (thread) {
        if (is_healthy && process && process->lineage.generation && is_last_thread())
            count_healthy_child(thread->phase ?: phase_of(process));
        visit_history(tid, thread, FORGET_CALLS | (is_healthy ? MARK_CALLS_HEALTHY : 0));
        threads.delete(&tid);
    }
    if (is_last_thread())
        forget_signals();
    forget_thread(process);
    return 0;
}

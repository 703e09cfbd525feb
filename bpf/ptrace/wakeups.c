/* For the supervisor: what became of a call when ptrace woke the thread that slept in it.
 *
 * These programs run for every process on the host, as far as is_supervised().
 */

#include "arch.h"
#include "kernel.h"
#include "shared.h"

#define JOBCTL_TRAP_STOP (1 << 19)
#define NO_TIME_OUT 0x7fffffffffffffff
#define ICANON 2
#define VTIME 5
#define VMIN 6
#define SIG_DFL 0
#define SIG_IGN 1
#define SIGNAL_QUEUED 0
#define TASK_INTERRUPTIBLE 1
/* SIGCHLD, SIGURG and SIGWINCH. */
#define IGNORED_BY_DEFAULT (1 << 17 | 1 << 23 | 1 << 28)
/* SIGCONT and the signals that stop a process have their effects when they are sent. */
#define ACTS_WHEN_SENT (31 << 18)

BPF_ARRAY(supervisor, u32, 1);
/* All by the thread's id in the supervisor's PID namespace. */
BPF_TABLE("lru_hash", u32, struct time_out, time_outs, 4096);
BPF_TABLE("lru_hash", u32, u32, waking_signals, 4096);
/* When a signal was sent that the thread has yet to stop for. */
BPF_TABLE("lru_hash", u32, u64, expected_stops, 4096);

int note_supervisor(void *context)
{
    u32 zero = 0, pid = bpf_get_current_pid_tgid() >> 32;

    return supervisor.update(&zero, &pid);
}

/* Returns the thread's id as the supervisor knows it, or 0 if it has another tracer or none. */
static __always_inline u32 supervised_id(u64 task)
{
    u32 zero = 0, *ours = supervisor.lookup(&zero);
    u64 tracer = read_u64(task + OFFSET_task_struct__parent);

    if (!ours || read_u32(tracer + OFFSET_task_struct__tgid) != *ours)
        return 0;

    u64 level = read_u32(read_u64(tracer + OFFSET_task_struct__thread_pid) + OFFSET_pid__level);
    u64 ids = read_u64(task + OFFSET_task_struct__thread_pid) + OFFSET_pid__numbers;

    return read_u32(ids + level * SIZE_upid + OFFSET_upid__nr);
}

static __always_inline u32 is_supervised(void)
{
    if (!MEMBER(u32, typed_current_task(), OFFSET_task_struct__ptrace))
        return 0;
    return supervised_id(bpf_get_current_task());
}

static __always_inline bool is_about_to_stop(u64 task, u32 tid)
{
    u64 shared = read_u64(task + OFFSET_task_struct__signal) + OFFSET_signal_struct__shared_pending;
    u64 pending = read_u64(task + OFFSET_task_struct__pending + OFFSET_sigpending__signal) |
                  read_u64(shared + OFFSET_sigpending__signal);

    return pending & ~read_u64(task + OFFSET_task_struct__blocked) ||
           read_u64(task + OFFSET_task_struct__jobctl) & JOBCTL_TRAP_STOP ||
           waking_signals.lookup(&tid);
}

/* A sleep with a time-out keeps a timer on the thread's stack, and cancels it if woken early. */
static __always_inline void note_time_out(u64 timer, u64 expiry, bool is_in_ticks)
{
    u32 tid = is_supervised();
    u64 task = bpf_get_current_task();

    if (!tid || timer - read_u64(task + OFFSET_task_struct__stack) >= KERNEL_STACK_BYTES ||
        !is_about_to_stop(task, tid))
        return;

    struct time_out found = {read_u64(expiry), 0, read_u64(task + OFFSET_task_struct__nvcsw)};

    if (is_in_ticks) {
        found.ticks = found.time - bpf_jiffies64();
        found.time = bpf_ktime_get_ns();
    }
    time_outs.update(&tid, &found);
}

int on_hrtimer_cancel(struct bpf_raw_tracepoint_args *context)
{
    note_time_out(context->args[0], context->args[0] + OFFSET_hrtimer___softexpires, false);
    return 0;
}

int on_timer_cancel(struct bpf_raw_tracepoint_args *context)
{
    note_time_out(context->args[0], context->args[0] + OFFSET_timer_list__expires, true);
    return 0;
}

static __always_inline bool ignores(u64 task, u32 number)
{
    u64 action = read_u64(task + OFFSET_task_struct__sighand) + OFFSET_sighand_struct__action +
                 (number - 1) * SIZE_k_sigaction;
    u64 handler = read_u64(action + OFFSET_k_sigaction__sa + OFFSET_sigaction__sa_handler);

    return !(read_u64(task + OFFSET_task_struct__blocked) >> (number - 1) & 1) &&
           (handler == SIG_IGN || (handler == SIG_DFL && IGNORED_BY_DEFAULT >> number & 1));
}

static __always_inline void mark_woken(u64 task, u32 number, bool is_shared)
{
    u32 tid = supervised_id(task);
    u64 now = bpf_ktime_get_ns();

    if (!tid || !ignores(task, number))
        return;
    if (!(read_u32(task + OFFSET_task_struct____state) & TASK_INTERRUPTIBLE))
        expected_stops.update(&tid, &now);
    if (is_shared)
        waking_signals.update(&tid, &number);
}

/* A signal that a process ignores is queued all the same if it is traced. It wakes the thread that
 * it was sent to, or else the one at `curr_target`.
 */
int on_signal_sent(struct bpf_raw_tracepoint_args *context)
{
    u64 task = context->args[2];
    u32 number = context->args[0] & 31;

    if (context->args[0] > 31 || context->args[4] != SIGNAL_QUEUED ||
        !read_u32(task + OFFSET_task_struct__ptrace) || ACTS_WHEN_SENT >> number & 1)
        return 0;

    u64 signal = read_u64(task + OFFSET_task_struct__signal);
    bool is_shared = context->args[3] && read_u32(signal + OFFSET_signal_struct__live) > 1;

    mark_woken(task, number, is_shared);
    if (is_shared)
        mark_woken(read_u64(signal + OFFSET_signal_struct__curr_target), number, true);
    return 0;
}

/* Another thread may take the signal first. The woken one would then fail with EINTR, and never
 * stop for the supervisor to see. So it gets a copy of its own, which it ignores just the same.
 */
int on_call_return(struct bpf_raw_tracepoint_args *context)
{
    u32 tid = is_supervised(), *found = tid ? waking_signals.lookup(&tid) : NULL;

    if (found) {
        u32 number = *found;

        waking_signals.delete(&tid);
        if (ignores(bpf_get_current_task(), number))
            bpf_send_signal_thread(number);
    }
    return 0;
}

/* At descriptor args[1] of the task whose /proc folder is open as args[0]. To get a copy of the
 * socket and ask it would move it to another cgroup.
 */
static __always_inline u64 queried_socket(struct bpf_raw_tracepoint_args *context)
{
    u64 file = file_at(task_of_folder(context->args[0]), context->args[1]);

    return read_u64(read_u64(file + OFFSET_file__private_data) + OFFSET_socket__sk);
}

int query_peek_offset(struct bpf_raw_tracepoint_args *context)
{
    return (int)read_u32(queried_socket(context) + OFFSET_sock__sk_peek_off) >= 0;
}

int query_time_outs(struct bpf_raw_tracepoint_args *context)
{
    u64 socket = queried_socket(context);

    return read_u64(socket + OFFSET_sock__sk_sndtimeo) != NO_TIME_OUT ||
           read_u64(socket + OFFSET_sock__sk_rcvtimeo) != NO_TIME_OUT;
}

/* How many bytes a read waits for. */
int query_socket_minimum(struct bpf_raw_tracepoint_args *context)
{
    return read_u32(queried_socket(context) + OFFSET_sock__sk_rcvlowat);
}

/* The same for a terminal, unless it reads lines or has a timer between bytes. */
int query_terminal_minimum(struct bpf_raw_tracepoint_args *context)
{
#if HAS(OFFSET_tty_file_private__tty)
    u64 file = file_at(task_of_folder(context->args[0]), context->args[1]);
    u64 private_data = read_u64(file + OFFSET_file__private_data);
    u64 terminal = read_u64(private_data + OFFSET_tty_file_private__tty);
    u64 mode = terminal + OFFSET_tty_struct__termios;
    u64 characters = read_u64(mode + OFFSET_ktermios__c_cc);

    if (!(read_u32(mode + OFFSET_ktermios__c_lflag) & ICANON) && !(u8)(characters >> 8 * VTIME))
        return (u8)(characters >> 8 * VMIN);
#endif
    return 0;
}

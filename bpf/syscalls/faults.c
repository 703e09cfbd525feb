/* The signals that mean a crash: what caused each, and glibc's abort message. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/mappings.c"
#include "core/processes.c"
#include "syscalls/recorder.c"

#define SIGABRT 6
/* SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS. */
#define CRASH_SIGNALS (1U << 4 | 1U << 5 | 1U << 6 | 1U << 7 | 1U << 8 | 1U << 11 | 1U << 31)
#define SIG_DFL 0
#define SIG_IGN 1
#define SIGNAL_UNKILLABLE 0x40
#define MAX_CALLS_TO_ABORT 8
#define SIGINFO_CODE 8
#define SIGINFO_ADDRESS 16

/* Only a process that has had such a signal has one of these. */
struct signals {
    struct sender sender;
    struct fault handled;
    struct fault fatal;
    u64 likely_message;
};

BPF_F_TABLE("hash", u32, struct signals, signals, 4096, 0);
/* For a module that is glibc: what to add to a frame's load address to find __abort_msg. */
BPF_ARRAY(abort_messages, u64, MAX_MODULES);

static __always_inline bool is_crash_signal(u64 number)
{
    return number < 32 && CRASH_SIGNALS >> number & 1;
}

static __always_inline struct signals *signals_of(u32 pid)
{
    struct signals blank = {0};
    struct signals *found = signals.lookup_or_try_init(&pid, &blank);

    if (!found)
        COUNT_DROP(dropped_events);
    return found;
}

static __always_inline struct signals *known_signals(void)
{
    u32 pid = bpf_get_current_pid_tgid() >> 32;

    return signals.lookup(&pid);
}

static __always_inline void forget_signals(void)
{
    u32 pid = bpf_get_current_pid_tgid() >> 32;

    signals.delete(&pid);
}

/* The sender is noted now: `kill` has exited by the time that its signal is delivered. */
int on_signal_sent(struct bpf_raw_tracepoint_args *context)
{
    u32 number = context->args[0];

    if (!is_crash_signal(number))
        return 0;

    u32 pid = read_u32(context->args[2] + OFFSET_task_struct__tgid);
    struct signals *receiver = processes.lookup(&pid) ? signals_of(pid) : NULL;

    if (receiver) {
        u32 sender = is_visible(bpf_get_current_task()) ? new_event(0).pid : 0;

        receiver->sender =
            (struct sender){.signal = number, .pid = sender, .uid = bpf_get_current_uid_gid()};
        bpf_get_current_comm(&receiver->sender.name, TASK_NAME);
    }
    return 0;
}

static __always_inline u32 flags_at(u64 address)
{
    u64 vma = find_vma(current_mm(), address);

    return vma ? read_u64(vma + OFFSET_vm_area_struct__vm_flags) & 0xff : NOT_MAPPED;
}

/* Returns false if it only repeats the fault before, whose stack is known. */
static __always_inline bool describe_fault(struct fault *fault, u32 number, u64 info,
                                           struct sender *sender)
{
    struct pt_regs *registers = task_registers(typed_current_task());
    u64 task = bpf_get_current_task(), address = read_u64(info + SIGINFO_ADDRESS);
    u64 pc = read_u64((u64)registers + PC_OFFSET), sp = read_u64((u64)registers + SP_OFFSET);

    fault->time = bpf_ktime_get_ns();
    if (fault->signal == number && fault->address == address && fault->pc == pc &&
        fault->sp == sp) {
        fault->repeats++;
        return false;
    }
    fault->signal = number;
    fault->code = read_u32(info + SIGINFO_CODE);
    fault->address = address;
    fault->pc = pc;
    fault->sp = sp;
    fault->stack = fault->repeats = 0;
    fault->access = last_fault_access(task);
    fault->tid = visible_id(task);
    fault->address_flags = flags_at(address);
    fault->sp_flags = flags_at(sp);
    fault->sender = *sender;
    return true;
}

/* The first process of a PID namespace ignores the signals that it has no handler for. */
static __always_inline bool is_unkillable(void)
{
    u64 signal = read_u64(bpf_get_current_task() + OFFSET_task_struct__signal);

    return read_u32(signal + OFFSET_signal_struct__flags) & SIGNAL_UNKILLABLE;
}

/* glibc maps a page for its message, starts that with the size, and then only raises the signal. */
static __always_inline void note_likely_message(struct signals *received)
{
    struct thread *thread = known_thread();
    u32 size;

    if (thread && thread->calls - thread->mapped_at <= MAX_CALLS_TO_ABORT &&
        !bpf_probe_read_user(&size, 4, (void *)thread->mapped) && size == thread->mapped_bytes)
        received->likely_message = thread->mapped;
}

/* glibc keeps the message for core files, whether or not it could be written anywhere. */
static __always_inline void read_abort_message(struct crash_event *crash, struct walk *walk,
                                               u64 likely)
{
    u64 frame = walk->stack.frames[0], record = 0;
    u32 module = frame >> FRAME_MODULE_SHIFT;
    u64 *distance = abort_messages.lookup(&module);

    /* A program can abort before Python has read its libraries. */
    if (!walk->stack.depth)
        record = likely;
    else if (distance && *distance)
        bpf_probe_read_user(&record, 8,
                            (void *)(crash->fatal.pc - (frame & FRAME_OFFSET_MASK) + *distance));
    /* The text follows its size, an int. */
    if (record)
        bpf_probe_read_user_str(crash->message, MAX_MESSAGE, (void *)record + 4);
}

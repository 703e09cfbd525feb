/* Follows the descendants of the targets, and picks up a target that is started again. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/processes.c"

BPF_F_TABLE("hash", u32, struct family, families, CAPACITY(65536, 16384), ON_DEMAND);
BPF_HASH(awaited_names, struct task_name, u8, 256);

/* For sched_process_fork. Returns the global pid of a new process, and 0 for a thread. */
static __always_inline u32 follow_fork(struct process *parent, u64 task)
{
    struct settings *settings = get_settings();
    u32 pid = read_u32(task + OFFSET_task_struct__tgid), root = parent->lineage.root;

    if (!settings || pid == bpf_get_current_pid_tgid() >> 32)
        return 0;
    if (!settings->follows_forks) {
        ADD_TO_COUNTER(untraced_children, 1);
        return 0;
    }

    u64 signal = read_u64(bpf_get_current_task() + OFFSET_task_struct__signal);
    struct family blank = {0};
    struct family *family = families.lookup_or_try_init(&root, &blank);
    struct process child = {
        .mm_id = id_of_mm(read_u64(task + OFFSET_task_struct__mm)),
        .pid = visible_id(task),
        .lineage = {
            .root = root,
            .parent = parent->pid,
            .generation = parent->lineage.generation + 1,
            .parent_threads = read_u32(signal + OFFSET_signal_struct__live),
            .fork_time = bpf_ktime_get_ns(),
        },
    };

    if (family) {
        ADD(family->descendants, 1);
        child.lineage.ordinal = family->descendants;
        if (child.lineage.generation == 1) {
            ADD(family->children, 1);
            child.lineage.ordinal = family->children;
        }
    } else {
        COUNT_DROP(dropped_events);
    }
    if (!processes.update(&pid, &child))
        return pid;
    COUNT_DROP(dropped_events);
    return 0;
}

/* For sched_process_exec, in a process that is not traced. */
static __always_inline void adopt_if_awaited(void)
{
    u64 task = bpf_get_current_task();
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct task_name name = {0};

    bpf_get_current_comm(&name, sizeof name);
    if (awaited_names.lookup(&name) && is_visible(task)) {
        struct process target = {.mm_id = id_of_mm(current_mm()), .pid = visible_id(task)};

        target.lineage.root = target.pid;
        target.lineage.has_execed = true;
        processes.insert(&pid, &target);
    }
}

static __always_inline void enter_program(struct process *process)
{
    process->mm_id = id_of_mm(current_mm());
    process->lineage.has_execed = true;
}

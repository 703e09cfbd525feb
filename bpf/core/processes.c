/* The traced processes, by their id in the first PID namespace. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "stacks/unwind.c"

BPF_F_TABLE("hash", u32, struct process, processes, CAPACITY(65536, 16384), ON_DEMAND);
/* How they ended, by the pid that memtrace sees. Only a parent can ask the kernel that. */
BPF_TABLE("lru_hash", u32, struct ending, endings, 4096);

#define SIGNAL_GROUP_EXIT 4

static __always_inline struct process *current_process(void)
{
    u32 pid = bpf_get_current_pid_tgid() >> 32;

    return processes.lookup(&pid);
}

static __always_inline bool recording(void)
{
    struct settings *settings = get_settings();

    return settings && settings->is_recording;
}

static __always_inline void announce_exec(struct process *process)
{
    struct exec_event exec = {new_event(EVENT_EXEC), id_of_mm(current_mm()), bpf_ktime_get_ns()};

    process->mm_id = exec.mm_id;
    send(&exec, sizeof exec, NOW);
}

/* In sched_process_exit, the exiting thread is no longer counted. */
static __always_inline bool is_last_thread(void)
{
    u64 signal = read_u64(bpf_get_current_task() + OFFSET_task_struct__signal);

    return read_u32(signal + OFFSET_signal_struct__live) == 0;
}

static __always_inline void note_ending(u32 pid)
{
    u64 task = bpf_get_current_task(), signal = read_u64(task + OFFSET_task_struct__signal);
    bool is_whole = read_u32(signal + OFFSET_signal_struct__flags) & SIGNAL_GROUP_EXIT;
    struct ending ending = {
        bpf_ktime_get_ns(),
        read_u32(is_whole ? signal + OFFSET_signal_struct__group_exit_code
                          : task + OFFSET_task_struct__exit_code),
        is_oom_victim(task),
    };

    endings.update(&pid, &ending);
}

/* Forgets the process with its last thread, so that a reused pid is not traced. Threads that exit
 * together can arrive here in any order, so the process may be forgotten already.
 */
static __always_inline void forget_thread(struct process *process)
{
    u64 ids = bpf_get_current_pid_tgid();
    u32 pid = ids >> 32;

    forget_walk(ids);
    if (!process)
        return;
    if (is_last_thread()) {
        if (!process->lineage.generation)
            note_ending(process->pid);
        processes.delete(&pid);
    } else if (process->probed_tid == (u32)ids) {
        struct event exit = new_event(EVENT_THREAD_EXIT);

        send(&exit, sizeof exit, NOW);
    }
}

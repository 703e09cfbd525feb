/* The traced processes, by their id in the first PID namespace. */

BPF_F_TABLE("hash", u32, struct process, processes, CAPACITY(65536, 16384), ON_DEMAND);

static __always_inline struct process *current_process(void)
{
    u32 pid = bpf_get_current_pid_tgid() >> 32;

    return processes.lookup(&pid);
}

static __always_inline bool recording(void)
{
    struct control *settings = get_control();

    return settings && settings->recording;
}

static __always_inline void announce_exec(struct process *process)
{
    struct exec_event exec = {new_event(EVENT_EXEC), image_of(current_mm())};

    process->image = exec.image;
    send(&exec, sizeof exec, NOW);
}

/* In sched_process_exit, the exiting thread is no longer counted. */
static __always_inline bool is_last_thread(void)
{
    u64 signal = read_u64(bpf_get_current_task() + OFFSET_task_struct__signal);

    return read_u32(signal + OFFSET_signal_struct__live) == 0;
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
        processes.delete(&pid);
    } else if (process->anchor == (u32)ids) {
        struct event exit = new_event(EVENT_THREAD_EXIT);

        send(&exit, sizeof exit, NOW);
    }
}

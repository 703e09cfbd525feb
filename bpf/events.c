/* The channel to Python: the control block, and a ring of events. */

BPF_F_TABLE("array", u32, struct control, control, 1, BPF_F_MMAPABLE);
BPF_RINGBUF_OUTPUT(events, RING_BYTES / PAGE_SIZE);

/* Waking Python costs the target an interrupt. Python also looks many times a second. */
#define SOON BPF_RB_NO_WAKEUP
#define NOW BPF_RB_FORCE_WAKEUP

static __always_inline struct control *get_control(void)
{
    u32 zero = 0;

    return control.lookup(&zero);
}

#define COUNT_DROP(counter)                        \
    do {                                           \
        struct control *counters = get_control();  \
        if (counters)                              \
            ADD(counters->counter, 1);             \
    } while (0)

static __always_inline bool try_send(void *event, u64 size, u64 urgency)
{
    return events.ringbuf_output(event, size, urgency) == 0;
}

static __always_inline void send(void *event, u64 size, u64 urgency)
{
    if (!try_send(event, size, urgency))
        COUNT_DROP(dropped_events);
}

static __always_inline u32 namespace_level(u64 task)
{
    return read_u32(read_u64(task + OFFSET_task_struct__thread_pid) + OFFSET_pid__level);
}

/* A task's struct upid at the level of memtrace's PID namespace. */
static __always_inline u64 visible_pid(u64 task)
{
    struct control *settings = get_control();
    u64 pid = read_u64(task + OFFSET_task_struct__thread_pid);

    return settings ? pid + OFFSET_pid__numbers + settings->pid_level * SIZE_upid : 0;
}

static __always_inline u32 visible_id(u64 task)
{
    return read_u32(visible_pid(task) + OFFSET_upid__nr);
}

static __always_inline bool is_visible(u64 task)
{
    struct control *settings = get_control();

    return settings && namespace_level(task) >= settings->pid_level &&
           read_u64(visible_pid(task) + OFFSET_upid__ns) == settings->pid_namespace;
}

static __always_inline struct event new_event(u32 type)
{
    u64 task = bpf_get_current_task();

    return (struct event){
        .type = type,
        .pid = visible_id(read_u64(task + OFFSET_task_struct__group_leader)),
        .tid = visible_id(task),
    };
}

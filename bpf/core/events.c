/* The channel to Python: its settings, the counters, and a ring of events. */

#include "kernel.h"
#include "shared.h"

/* What query_self finds out about memtrace itself. */
struct tracer {
    /* How deep its PID namespace lies. All reported pids are those seen from there. */
    u64 pid_level;
    u64 pid_namespace;
    /* Where a task's saved user registers lie, from the base of its kernel stack. */
    u64 registers_offset;
};

BPF_F_TABLE("array", u32, struct settings, settings_map, 1, BPF_F_MMAPABLE);
BPF_F_TABLE("array", u32, struct counters, counters_map, 1, BPF_F_MMAPABLE);
BPF_ARRAY(tracer_map, struct tracer, 1);
BPF_RINGBUF_OUTPUT(events, RING_BYTES / PAGE_SIZE);

/* Waking Python costs the target an interrupt. Python also looks many times a second. */
#define SOON BPF_RB_NO_WAKEUP
#define NOW BPF_RB_FORCE_WAKEUP

static __always_inline struct settings *get_settings(void)
{
    u32 zero = 0;
    return settings_map.lookup(&zero);
}

static __always_inline struct counters *get_counters(void)
{
    u32 zero = 0;
    return counters_map.lookup(&zero);
}

static __always_inline struct tracer *get_tracer(void)
{
    u32 zero = 0;
    return tracer_map.lookup(&zero);
}

#define ADD_TO_COUNTER(name, amount)                \
    do {                                            \
        struct counters *counters = get_counters(); \
        if (counters)                               \
            ADD(counters->name, amount);            \
    } while (0)
#define COUNT_DROP(name) ADD_TO_COUNTER(name, 1)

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
    struct tracer *tracer = get_tracer();
    u64 pid = read_u64(task + OFFSET_task_struct__thread_pid);

    return tracer ? pid + OFFSET_pid__numbers + tracer->pid_level * SIZE_upid : 0;
}

static __always_inline u32 visible_id(u64 task)
{
    return read_u32(visible_pid(task) + OFFSET_upid__nr);
}

static __always_inline bool is_visible(u64 task)
{
    struct tracer *tracer = get_tracer();

    return tracer && namespace_level(task) >= tracer->pid_level &&
           read_u64(visible_pid(task) + OFFSET_upid__ns) == tracer->pid_namespace;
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

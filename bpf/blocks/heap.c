/* The probes on an allocator's functions, and on mmap, mremap and munmap. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "blocks/blocks.c"
#include "core/events.c"
#include "core/processes.c"
#include "stacks/unwind.c"

#define TIME_ONE_WALK_IN 64
#define READ_CLOCKS_ONCE_IN 16
/* Time from before this tells nothing of what the probes cost now. */
#define RECENT_NS 500000000
#define MAP_ANONYMOUS 0x20
#define MAP_FAILED ADDRESS_MAX
/* A call that is further down than this is taken to be on another stack. */
#define MAX_NESTING_BYTES 32768
#define PF_SIGNALED 0x400
#define FREED_SLOTS 4096
#define MAX_COPIED_BYTES ((1 << 20) - 1)

struct string {
    char text[MAX_COPIED_BYTES];
};

/* The state of a walk: the block or range that the call has made. */
struct allocation {
    struct block_key key;
    u64 size;
    u64 time;
    struct probe_site site;
};

BPF_F_TABLE("hash", u32, struct pending_call, calls, CAPACITY(65536, 4096), ON_DEMAND);
/* The calls that a signal handler or a coroutine has left for a while, by their caller's frame. */
BPF_TABLE("lru_hash", struct block_key, struct pending_call, suspended_calls, 1024);
/* The thread that left a call which it had not entered, by the caller's frame. */
BPF_TABLE("lru_hash", struct block_key, u32, stray_returns, 1024);
/* Some of the addresses that were freed last, mixed with their mm_id and the function. */
BPF_ARRAY(freed_lately, u64, FREED_SLOTS);
/* Only written, to learn a length. */
BPF_ARRAY(measured_strings, struct string, 1);
/* The untraced processes that may have breakpoints, each with the mm_id that they came from. */
BPF_TABLE("lru_hash", u32, u64, probed_children, 4096);
/* Bytes from one sample to the next. They stay 0 if the calls that arrive are a sample already. */
BPF_F_TABLE("array", u32, u64, distances, DISTANCES, BPF_F_MMAPABLE);

static __always_inline u64 argument(struct pt_regs *registers, u8 offset, u64 otherwise)
{
    return offset >= COPIES_STRING ? otherwise : register_at(registers, offset);
}

#define COOKIE(type, context) \
    (((union { u64 word; type value; }){attach_cookie(context)}).value)

static __always_inline void count_trap(struct heap_usage *used, u8 flags)
{
    if (flags & SITE_STEPPED)
        ADD(used->stepped_traps, 1);
    else
        ADD(used->emulated_traps, 1);
}

static __always_inline bool is_in_force(struct process *process, struct probe_site site)
{
    return site.flags >> SITE_SET_SHIFT == process->probe_set && recording();
}

/* An exception or a longjmp may have left the call. While it runs, its return address is intact. */
static __always_inline bool is_running(struct pending_call *call)
{
    u64 top;

    return !bpf_probe_read_user(&top, 8, (void *)(call->caller.sp - RETURN_ADDRESS_BYTES)) &&
           (top == call->caller.pc || top == return_trampoline(current_mm()));
}

/* A tail call has the same caller. But so has the next call, after one that was abandoned. */
static __always_inline bool is_nested(struct pending_call *outer, struct probe_site site,
                                      u64 caller_sp)
{
    u64 distance = outer->caller.sp - caller_sp;

    return distance < MAX_NESTING_BYTES && (distance || site.function != outer->site.function) &&
           is_running(outer);
}

/* A coroutine can be left in one thread, and go on in another. */
static __always_inline bool has_returned_elsewhere(struct pending_call *call)
{
    struct block_key key = {call->caller.sp, call->mm_id};
    u32 *tid = stray_returns.lookup(&key);

    if (!tid || *tid == (u32)bpf_get_current_pid_tgid())
        return false;
    stray_returns.delete(&key);
    return true;
}

/* The call counts as dropped until it is resumed. */
static __always_inline void suspend(struct pending_call *call)
{
    struct block_key key = {call->caller.sp, call->mm_id};

    if (has_returned_elsewhere(call)) {
        COUNT_DROP(dropped_allocations);
        return;
    }
    suspended_calls.update(&key, call);
    if (!call->may_throw)
        COUNT_DROP(dropped_allocations);
}

/* Makes the suspended call of that caller the thread's pending one, if there is such a call. */
static __always_inline bool resume(struct pending_call *call, u64 caller_sp, u64 mm_id)
{
    struct block_key key = {caller_sp, mm_id};
    struct pending_call *found = suspended_calls.lookup(&key);

    if (!found || !is_running(found))
        return false;
    if (call->caller.sp)
        suspend(call);
    __builtin_memcpy(call, found, offsetof(struct pending_call, last_caller_sp));
    suspended_calls.delete(&key);
    if (!call->may_throw)
        ADD_TO_COUNTER(dropped_allocations, -1);
    return true;
}

static __always_inline struct pending_call *known_call(void)
{
    u32 tid = bpf_get_current_pid_tgid();

    return calls.lookup(&tid);
}

static __always_inline struct pending_call *current_call(void)
{
    struct pending_call *call = known_call();

    if (call)
        return call;

    u32 tid = bpf_get_current_pid_tgid();
    struct pending_call blank = {0};

    return calls.lookup_or_try_init(&tid, &blank);
}

/* On a busy host, a thread pays for each moment on a CPU with a wait for the next. */
static __always_inline void read_clocks(struct heap_usage *used, struct pending_call *call)
{
#if HAS(OFFSET_task_struct__sched_info)
    u64 task = bpf_get_current_task();
    u64 running = read_u64(task + OFFSET_task_struct__se + OFFSET_sched_entity__sum_exec_runtime);
    u64 waiting = read_u64(task + OFFSET_task_struct__sched_info + OFFSET_sched_info__run_delay);

    if (call->calls > 1 && running - call->running_ns + waiting - call->waiting_ns < RECENT_NS) {
        ADD(used->running_ns, running - call->running_ns);
        ADD(used->waiting_ns, waiting - call->waiting_ns);
    }
    call->running_ns = running;
    call->waiting_ns = waiting;
#endif
}

static __always_inline u64 *freed_slot(struct block_key *key, u64 *mark)
{
    u64 hash = mix(mix(0, key->mm_id), key->address);
    u32 slot = hash % FREED_SLOTS;

    *mark = hash << 16;
    return freed_lately.lookup(&slot);
}

/* An address that one function frees twice was handed out in between, by a path with no probe.
 * Another function may only have been called by the first.
 */
static __always_inline void note_free(struct heap_usage *used, struct block_key *key,
                                      struct probe_site site)
{
    u64 mark, *slot = freed_slot(key, &mark);

    ADD(used->frees, 1);
    if (!slot || site.flags & SITE_FREES_TWICE)
        return;
    if (*slot == (mark | site.function))
        ADD(used->unseen_allocations, 1);
    else if ((*slot ^ mark) >> 16)
        *slot = mark | site.function;
}

static __always_inline void note_allocation(struct heap_usage *used, struct block_key *key)
{
    u64 mark, *slot = freed_slot(key, &mark);

    ADD(used->allocations, 1);
    if (slot && !((*slot ^ mark) >> 16))
        *slot = 0;
}

/* The copy may not be written yet, so the original is measured. */
static __always_inline u64 copied_size(struct pending_call *call)
{
    u32 zero = 0;
    struct string *copy = measured_strings.lookup(&zero);
    u64 limit = call->site.count_register == NO_REGISTER ? ADDRESS_MAX : call->count;
    u64 room = MIN(limit, MAX_COPIED_BYTES - 1) + 1;

    OPAQUE(room);
    room &= MAX_COPIED_BYTES;

    long size = copy ? bpf_probe_read_user_str(copy->text, room, (void *)call->size) : 0;

    /* The helper reads one byte more than strndup may. */
    size = size < 0 ? room : size;
    if (size == MAX_COPIED_BYTES)
        COUNT_DROP(dropped_allocations);
    return size;
}

int on_call(struct pt_regs *registers)
{
    struct process *process = current_process();
    struct probe_site site = COOKIE(struct probe_site, registers);
    struct heap_usage *used;

    if (!process || !is_in_force(process, site) || !(used = usage_of(process->mm_id)))
        return 0;

    struct block_key old = {argument(registers, site.block_register, 0), process->mm_id};
    struct block removed = {0};

    count_trap(used, site.flags);
    if (site.size_register == NO_REGISTER && old.address)
        note_free(used, &old, site);
    /* A block leaves the table before the allocator can hand its address to another thread. */
    if (site.shape == SHAPE_HEAP && old.address && !remove_block(used, &old, &removed)) {
        ADD(used->other_frees, 1);
        old.address = 0;
    }
    if (site.size_register == NO_REGISTER)
        return 0;

    struct pending_call *call = current_call();
    if (!call) {
        COUNT_DROP(dropped_allocations);
        return 0;
    }
    if (call->calls++ % READ_CLOCKS_ONCE_IN == 0)
        read_clocks(used, call);
    if (call->caller.sp && call->mm_id == old.mm_id) {
        if (is_nested(call, site, STACK_POINTER(registers) + RETURN_ADDRESS_BYTES))
            return 0;
        suspend(call);
    }

    set_caller_cursor(&call->caller, registers);
    call->last_caller_sp = 0;
    call->site = site;
    call->may_throw = site.flags & SITE_MAY_THROW;
    call->mm_id = old.mm_id;
    call->size = argument(registers, site.size_register, 0);
    call->count = argument(registers, site.count_register, 1);
    call->result_address = argument(registers, site.result_register, 0);
    call->old_address = old.address;
    call->old_block = removed;
    if (site.shape != SHAPE_HEAP)
        call->time = bpf_ktime_get_ns();
    return 0;
}

static __always_inline void send_range(struct pending_call *call, u64 mm_id, u64 start, u64 origin)
{
    u64 shape = call->site.shape;
    struct range_event range = {
        .event = new_event(EVENT_RANGE),
        .mm_id = mm_id,
        .called_at = call->time,
        .returned_at = bpf_ktime_get_ns(),
        .old_start = call->old_address,
        .old_size = shape == SHAPE_UNMAP ? call->size : shape == SHAPE_REMAP ? call->count : 0,
        .start = start,
        .size = shape == SHAPE_UNMAP ? 0 : call->size,
        .origin = origin,
        .shape = shape,
    };

    send(&range, sizeof range, SOON);
}

/* Returns the size of the new block or anonymous range, or ADDRESS_MAX if there is none. */
static __always_inline u64 take_result(struct heap_usage *used, struct pending_call *call,
                                  struct block_key *key)
{
    if (call->site.shape != SHAPE_HEAP) {
        if (call->site.shape == SHAPE_UNMAP ? (int)key->address : key->address == MAP_FAILED)
            return ADDRESS_MAX;
        if (call->site.shape == SHAPE_MAP && call->count & MAP_ANONYMOUS)
            return call->size;
        send_range(call, key->mm_id, key->address, 0);
        return ADDRESS_MAX;
    }
    if (call->result_address) {
        int error = key->address;

        key->address = 0;
        if (!error && bpf_probe_read_user(&key->address, 8, (void *)call->result_address))
            COUNT_DROP(dropped_allocations);
    }
    if (key->address) {
        note_allocation(used, key);
        if (call->site.result_register == COPIES_STRING)
            return copied_size(call);
        return call->size * call->count;
    }
    /* A resize to zero bytes frees the block. Any other failure keeps it. */
    key->address = call->old_address;
    if (key->address && call->size && call->count)
        add_block(used, key, &call->old_block);
    return ADDRESS_MAX;
}

static __always_inline u64 draw_distance(void)
{
    u32 index = bpf_get_prandom_u32() % DISTANCES;
    u64 *distance = distances.lookup(&index);

    return distance ? *distance : 1;
}

static __always_inline bool is_passed_over(struct pending_call *call, u64 size)
{
    u64 left = call->until_sample ?: draw_distance();

    call->until_sample = size < left ? left - size : 0;
    return size < left;
}

/* Does not return if it walks the stack. */
static __always_inline void end_call(void *context, struct heap_usage *used,
                                     struct pending_call *call, u64 result)
{
    struct settings *settings = get_settings();
    struct block_key key = {result, call->mm_id};

    call->last_caller_sp = call->caller.sp;
    call->caller.sp = 0;
    if (!settings)
        return;

    u64 size = take_result(used, call, &key);
    if (size == ADDRESS_MAX)
        return;
    if (size < settings->min_size || size > settings->max_size) {
        if (call->site.shape == SHAPE_MAP)
            send_range(call, key.mm_id, key.address, 0);
        return;
    }

    if (settings->sample_rate && call->site.shape == SHAPE_HEAP && is_passed_over(call, size))
        return;

    u64 now = bpf_ktime_get_ns();
    struct walk *walk = start_walk();

    if (!walk) {
        COUNT_DROP(dropped_allocations);
        return;
    }
    walk->stack.cursor = call->caller;
    walk->stack.cursor.sp = call->last_caller_sp;
    if (call->caller.pc == walk->trampoline)
        walk->stack.cursor.pc =
            displaced_return_address(call->last_caller_sp - RETURN_ADDRESS_BYTES);
    *WALK_STATE(struct allocation, walk) = (struct allocation){key, size, now, call->site};
    run_walk(context);
}

int on_function_exit(struct pt_regs *registers)
{
    struct exit_site site = COOKIE(struct exit_site, registers);
    struct pending_call *call = known_call();
    struct heap_usage *used;

    if (!call || !call->mm_id) {
        struct process *process = current_process();

        if (!process || !(call = current_call()))
            return 0;
        call->mm_id = process->mm_id;
    }
    if (!recording() || !(used = usage_of(call->mm_id)))
        return 0;
    count_trap(used, site.flags);
    if (site.condition != ALWAYS && !condition_holds(registers, site.condition))
        return 0;

    u64 caller_sp =
        register_at(registers, site.frame_register) + site.frame_addend + RETURN_ADDRESS_BYTES;
    u64 result = argument(registers, site.result_register, 0) + site.result_addend;

    /* One way out can pass two probes. */
    if (call->caller.sp != caller_sp && call->last_caller_sp == caller_sp)
        return 0;
    if (call->caller.sp != caller_sp && !resume(call, caller_sp, call->mm_id)) {
        struct block_key key = {caller_sp, call->mm_id};
        u32 tid = bpf_get_current_pid_tgid();

        if (call->caller.sp - caller_sp >= MAX_NESTING_BYTES)
            stray_returns.update(&key, &tid);
        return 0;
    }
    if (site.flags & EXIT_ESCAPES) {
        call->may_throw = false;
        return 0;
    }
    if (site.flags & EXIT_LOADS_RESULT)
        bpf_probe_read_user(&result, 8, (void *)result);
    end_call(registers, used, call, result);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();
    struct heap_usage *used;

    if (!walk)
        return 0;
    struct allocation *made = WALK_STATE(struct allocation, walk);
    struct block_key key = made->key;
    if (!(used = usage_of(key.mm_id)))
        return 0;
    struct block block = {made->size, made->time,
                          find_origin(walk, key.mm_id, made->site.function)};
    if (made->site.shape == SHAPE_HEAP) {
        add_block(used, &key, &block);
    } else {
        struct pending_call *call = known_call();

        /* A key is odd, so 2 is an origin that is unknown. */
        if (call)
            send_range(call, key.mm_id, key.address, block.origin ?: 2);
    }
    ADD(used->walks, 1);
    if (used->walks % TIME_ONE_WALK_IN == 0) {
        ADD(used->timed_walks, 1);
        ADD(used->walk_ns, bpf_ktime_get_ns() - block.time);
    }
    return 0;
}

int on_fork(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    u64 child = context->args[1];
    u64 *inherited = process ? &process->mm_id : probed_children.lookup(&pid);
    u32 child_pid = read_u32(child + OFFSET_task_struct__tgid);

    /* A new process, unlike a thread, is not traced, and may have a copy of the breakpoints. */
    if (child_pid == pid)
        return 0;
    if (inherited) {
        u64 mm_id = *inherited;

        if (process)
            usage_of(mm_id);
        probed_children.update(&child_pid, &mm_id);
    }
    if (process) {
        struct event fork = new_event(EVENT_FORK);

        fork.tid = visible_id(child);
        send(&fork, sizeof fork, SOON);
    }
    return 0;
}

/* No probe's program runs for a trap in another process than its own. */
int on_notifier(struct bpf_raw_tracepoint_args *context)
{
    struct settings *settings = get_settings();
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    struct heap_usage *used;
    u64 *mm_id;

    if (settings && context->args[0] == settings->trap_notifier &&
        (mm_id = probed_children.lookup(&pid)) &&
        !current_process() && (used = usage.lookup(mm_id)))
        count_trap(used, 0);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();
    u32 pid = bpf_get_current_pid_tgid() >> 32;

    probed_children.delete(&pid);
    if (process)
        announce_exec(process);
    return 0;
}

/* A thread that is killed, by a signal or by the exit or exec of another, has PF_SIGNALED. */
static __always_inline bool exits_alone(void)
{
    return !(read_u32(bpf_get_current_task() + OFFSET_task_struct__flags) & PF_SIGNALED) &&
           !is_last_thread();
}

int on_exit(struct bpf_raw_tracepoint_args *context)
{
    u32 tid = bpf_get_current_pid_tgid();
    struct pending_call *call = known_call();

    /* Unless the process ends too, another thread may yet go on with the call. */
    if (call && call->caller.sp && recording()) {
        if (exits_alone())
            suspend(call);
        else if (has_returned_elsewhere(call))
            COUNT_DROP(dropped_allocations);
    }
    calls.delete(&tid);
    probed_children.delete(&tid);
    forget_thread(current_process());
    return 0;
}

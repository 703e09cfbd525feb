/* The probes on an allocator's functions, and on mmap, mremap and munmap. */

#define TIME_ONE_WALK_IN 64
#define MAP_ANONYMOUS 0x20
#define MAP_FAILED ADDRESS_MAX

/* The outermost probed call that a thread is in. */
struct pending_call {
    /* The caller's frame. Its stack pointer is 0 when no call is pending. */
    struct cursor caller;
    struct probe_site site;
    u64 image;
    u64 size;
    u64 count;
    u64 result_address;
    u64 time;
    /* What a resize gave up on entry, to be put back if it fails. */
    u64 old_address;
    struct block old_block;
    /* How far the freeing of a linked list has come. */
    u64 chain_next;
    u64 chain_offset;
    /* With sampling: the bytes to the next sample, or 0 before the first draw. */
    u64 until_sample;
};

enum note { NOTE_ADDRESS, NOTE_SIZE, NOTE_FUNCTION, NOTE_TIME };

BPF_F_TABLE("hash", u32, struct pending_call, calls, CAPACITY(65536, 4096), ON_DEMAND);
BPF_F_TABLE("array", u32, u64, distances, DISTANCES, BPF_F_MMAPABLE);

static __always_inline u64 argument(struct pt_regs *registers, u8 offset, u64 otherwise)
{
    return offset == NO_REGISTER ? otherwise : register_at(registers, offset);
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

/* An exception or a longjmp may have left the pending call. While it runs, the top of its stack
 * holds the return probe's trampoline, or its own return address. A tail call has the same stack
 * pointer; one from a function with exit probes takes over, as none of those will fire.
 */
static __always_inline bool is_nested(struct pending_call *outer, u64 sp)
{
    bool has_exits = outer->site.flags & SITE_HAS_EXITS;
    u64 top;

    return outer->caller.sp >= sp + 8 + has_exits &&
           !bpf_probe_read_user(&top, 8, (void *)(outer->caller.sp - 8)) &&
           top == (has_exits ? outer->caller.pc : return_trampoline(current_mm()));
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

int on_call(struct pt_regs *registers)
{
    struct process *process = current_process();
    struct heap_usage *used;

    if (!process || !recording() || !(used = usage_of(process->image)))
        return 0;

    struct probe_site site = COOKIE(struct probe_site, registers);
    struct block_key old = {argument(registers, site.block_register, 0), process->image};
    struct block removed = {0};

    count_trap(used, site.flags);
    if (site.size_register == NO_REGISTER && old.address)
        ADD(used->frees, 1);
    /* A block leaves the table before the allocator can hand its address to another thread. */
    if (site.shape == SHAPE_HEAP && old.address && !remove_block(used, &old, &removed))
        old.address = 0;
    if (site.size_register == NO_REGISTER)
        return 0;

    struct pending_call *call = current_call();
    if (!call) {
        COUNT_DROP(dropped_allocations);
        return 0;
    }
    if (!(site.flags & SITE_HAS_EXITS))
        ADD(used->return_traps, 1);
    if (is_nested(call, STACK_POINTER(registers)))
        return 0;

    set_cursor(&call->caller, registers, false);
    if (site.flags & SITE_HAS_EXITS)
        bpf_probe_read_user(&call->caller.pc, 8, (void *)call->caller.sp);
    call->caller.sp += 8;
    call->site = site;
    call->image = old.image;
    call->size = argument(registers, site.size_register, 0);
    call->count = argument(registers, site.count_register, 1);
    call->result_address = argument(registers, site.result_register, 0);
    call->old_address = old.address;
    call->old_block = removed;
    if (site.shape != SHAPE_HEAP)
        call->time = bpf_ktime_get_ns();
    return 0;
}

static __always_inline void send_range(struct pending_call *call, u64 image, u64 start, u64 origin)
{
    u64 shape = call->site.shape;
    struct range_event range = {
        .event = new_event(EVENT_RANGE),
        .image = image,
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
static __always_inline u64 settle(struct heap_usage *used, struct pending_call *call,
                                  struct block_key *key)
{
    if (call->site.shape != SHAPE_HEAP) {
        if (call->site.shape == SHAPE_UNMAP ? (int)key->address : key->address == MAP_FAILED)
            return ADDRESS_MAX;
        if (call->site.shape == SHAPE_MAP && call->count & MAP_ANONYMOUS)
            return call->size;
        send_range(call, key->image, key->address, 0);
        return ADDRESS_MAX;
    }
    if (call->result_address) {
        int error = key->address;

        key->address = 0;
        if (!error && bpf_probe_read_user(&key->address, 8, (void *)call->result_address))
            COUNT_DROP(dropped_allocations);
    }
    if (key->address) {
        ADD(used->allocations, 1);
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

/* Does not return if it walks the stack. `pc` is the return address, or 0 if the call has it. */
static __always_inline void call_ended(void *context, u64 caller_sp, u64 pc, u64 result, u8 trap)
{
    struct pending_call *call = known_call();
    struct control *settings = get_control();
    struct heap_usage *used;

    if (!call || !settings || !(used = usage_of(call->image)))
        return;

    struct block_key key = {result, call->image};

    if (!pc)
        count_trap(used, trap);
    if (call->caller.sp != caller_sp || !pc != !!(call->site.flags & SITE_HAS_EXITS))
        return;
    call->caller.sp = 0;

    u64 size = settle(used, call, &key);
    if (size == ADDRESS_MAX)
        return;
    if (size < settings->min_size || size > settings->max_size) {
        if (call->site.shape == SHAPE_MAP)
            send_range(call, key.image, key.address, 0);
        return;
    }

    if (settings->sample_rate && !settings->has_gate && call->site.shape == SHAPE_HEAP &&
        is_passed_over(call, size))
        return;

    u64 now = bpf_ktime_get_ns();
    struct walk *walk = start_walk();

    if (!walk) {
        COUNT_DROP(dropped_allocations);
        return;
    }
    walk->stack.cursor = call->caller;
    walk->stack.cursor.sp = caller_sp;
    if (pc)
        walk->stack.cursor.pc = pc;
    walk->purpose = key.image;
    walk->notes[NOTE_ADDRESS] = key.address;
    walk->notes[NOTE_SIZE] = size;
    walk->notes[NOTE_FUNCTION] = call->site.function | call->site.shape << 16;
    walk->notes[NOTE_TIME] = now;
    run_walk(context);
}

int on_return(struct pt_regs *registers)
{
    call_ended(registers, STACK_POINTER(registers), INSTRUCTION_POINTER(registers),
               RETURN_VALUE(registers), 0);
    return 0;
}

int on_function_exit(struct pt_regs *registers)
{
    struct exit_site site = COOKIE(struct exit_site, registers);

    if (site.condition == ALWAYS || condition_holds(registers, site.condition))
        call_ended(registers, STACK_POINTER(registers) + site.depth + 8, 0,
                   argument(registers, site.result_register, 0), site.flags);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();
    struct heap_usage *used;

    if (!walk || !(used = usage_of(walk->purpose)))
        return 0;

    struct block_key key = {walk->notes[NOTE_ADDRESS], walk->purpose};
    struct block block = {walk->notes[NOTE_SIZE], walk->notes[NOTE_TIME]};

    block.origin = find_origin(walk, key.image, (u16)walk->notes[NOTE_FUNCTION]);
    if (walk->notes[NOTE_FUNCTION] >> 16 == SHAPE_HEAP) {
        add_block(used, &key, &block);
    } else {
        struct pending_call *call = known_call();

        /* A key is odd, so 2 is an origin that is unknown. */
        if (call)
            send_range(call, key.image, key.address, block.origin ?: 2);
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
    u64 child = context->args[1];

    /* A new process, unlike a thread, is not traced, and may have a copy of the breakpoints. */
    if (current_process() &&
        read_u32(child + OFFSET_task_struct__tgid) != bpf_get_current_pid_tgid() >> 32) {
        struct event fork = new_event(EVENT_FORK);

        fork.tid = visible_id(child);
        send(&fork, sizeof fork, SOON);
    }
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *context)
{
    struct process *process = current_process();

    if (process)
        announce_exec(process);
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *context)
{
    u32 tid = bpf_get_current_pid_tgid();

    calls.delete(&tid);
    forget_thread(current_process());
    return 0;
}

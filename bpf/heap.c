/* The table of outstanding heap blocks, kept by probes on the allocator's functions. */

#define TIME_ONE_WALK_IN 64

/* The outermost allocator call that a thread is in. */
struct pending_call {
    u64 sp;
    u64 size;
    u64 result_address;
    u64 function;
    /* What a resize gave up on entry, to be put back if it fails. */
    u64 old_address;
    struct block old_block;
};

enum note { NOTE_ADDRESS, NOTE_SIZE, NOTE_FUNCTION, NOTE_TIME };

BPF_F_TABLE("hash", struct block_key, struct block, blocks, CAPACITY(1 << 22, 1 << 21), ON_DEMAND);
BPF_F_TABLE("hash", u64, struct origin, origins, CAPACITY(1 << 19, 1 << 17), ON_DEMAND);
BPF_F_TABLE("hash", u32, struct pending_call, calls, CAPACITY(65536, 4096), ON_DEMAND);
BPF_F_TABLE("percpu_hash", u64, struct heap_usage, usage, CAPACITY(16384, 1024), ON_DEMAND);

static __always_inline struct heap_usage *usage_of(u64 image)
{
    struct heap_usage blank = {0};

    return usage.lookup_or_try_init(&image, &blank);
}

static __always_inline void account(struct heap_usage *totals, struct block *block, s64 sign)
{
    u64 key = block->origin;
    struct origin *origin = origins.lookup(&key);

    ADD(totals->bytes, sign * block->size);
    if (origin) {
        ADD(origin->bytes, sign * block->size);
        ADD(origin->count, sign);
    }
}

static __always_inline bool remove_block(struct heap_usage *totals, struct block_key *key,
                                         struct block *removed)
{
    struct block *block = blocks.lookup(key);

    if (!block)
        return false;
    *removed = *block;
    if (blocks.delete(key)) {
        COUNT_DROP(dropped_events);
        return false;
    }
    account(totals, removed, -1);
    return true;
}

static __always_inline void add_block(struct heap_usage *totals, struct block_key *key,
                                      struct block *block)
{
    struct block stale;

    /* The address is in the table already if its block was freed by a path with no probe. */
    if (!blocks.insert(key, block) || (remove_block(totals, key, &stale) && !blocks.insert(key, block)))
        account(totals, block, 1);
    else
        COUNT_DROP(dropped_allocations);
}

static __always_inline u64 argument(struct pt_regs *registers, u8 offset, u64 otherwise)
{
    return offset == NO_REGISTER ? otherwise : read_u64((u64)registers + offset);
}

static __always_inline struct probe_site site_of(void *context)
{
    union {
        u64 cookie;
        struct probe_site site;
    } probe = {attach_cookie(context)};

    return probe.site;
}

/* The pending call is still running if its return probe is in place. It may have been left by an
 * exception or a longjmp. A tail call has the same stack pointer as its caller had.
 */
static __always_inline bool is_nested(struct pending_call *outer, u64 sp)
{
    u64 return_address;

    return outer->sp >= sp && !bpf_probe_read_user(&return_address, 8, (void *)outer->sp) &&
           return_address == return_trampoline(current_mm());
}

static __always_inline struct pending_call *current_call(void)
{
    u32 tid = bpf_get_current_pid_tgid();
    struct pending_call blank = {0};

    return calls.lookup_or_try_init(&tid, &blank);
}

int on_call(struct pt_regs *registers)
{
    struct process *process = current_process();

    if (!process || !recording())
        return 0;

    struct probe_site site = site_of(registers);
    struct block_key old = {argument(registers, site.block_register, 0), process->image};
    struct heap_usage *totals = usage_of(old.image);
    struct block removed = {0};

    if (!totals) {
        COUNT_DROP(dropped_events);
        return 0;
    }
    if (site.stepped)
        ADD(totals->stepped_traps, 1);
    else
        ADD(totals->emulated_traps, 1);

    /* A block leaves the table before the allocator can hand its address to another thread. */
    bool was_held = old.address && remove_block(totals, &old, &removed);

    if (site.size_register == NO_REGISTER) {
        if (old.address)
            ADD(totals->frees, 1);
        return 0;
    }

    struct pending_call *call = current_call();
    u64 sp = STACK_POINTER(registers);

    if (!call) {
        COUNT_DROP(dropped_allocations);
        return 0;
    }
    ADD(totals->return_traps, 1);
    if (is_nested(call, sp))
        return 0;

    u64 size = argument(registers, site.size_register, 0);
    u64 count = argument(registers, site.count_register, 1);
    u64 bytes = size * count;

    /* A product that overflows makes the call fail, and must not pass for a request of 0. */
    if (!bytes && size && count)
        bytes = ADDRESS_MAX;
    *call = (struct pending_call){
        .sp = sp,
        .size = bytes,
        .result_address = argument(registers, site.result_register, 0),
        .function = site.function,
        .old_address = was_held ? old.address : 0,
        .old_block = removed,
    };
    return 0;
}

int on_return(struct pt_regs *registers)
{
    struct process *process = current_process();
    struct control *settings = get_control();

    if (!process || !settings)
        return 0;

    struct pending_call *call = current_call();
    if (!call || call->sp != STACK_POINTER(registers) - 8)
        return 0;
    call->sp = 0;

    struct block_key key = {RETURN_VALUE(registers), process->image};
    struct heap_usage *totals = usage_of(key.image);

    if (!totals)
        return 0;
    if (call->result_address) {
        int error = key.address;

        key.address = 0;
        if (!error && bpf_probe_read_user(&key.address, 8, (void *)call->result_address))
            COUNT_DROP(dropped_allocations);
    }
    if (!key.address) {
        /* A resize to zero bytes frees the block. Any other failure keeps it. */
        key.address = call->old_address;
        if (key.address && call->size)
            add_block(totals, &key, &call->old_block);
        return 0;
    }

    ADD(totals->allocations, 1);
    if (call->size < settings->min_size || call->size > settings->max_size)
        return 0;

    u64 now = bpf_ktime_get_ns();
    struct walk *walk = start_walk(registers, false);

    if (!walk) {
        struct block block = {call->size, now};

        COUNT_DROP(dropped_stacks);
        add_block(totals, &key, &block);
        return 0;
    }
    walk->purpose = key.image;
    walk->notes[NOTE_ADDRESS] = key.address;
    walk->notes[NOTE_SIZE] = call->size;
    walk->notes[NOTE_FUNCTION] = call->function;
    walk->notes[NOTE_TIME] = now;
    run_walk(registers);
    return 0;
}

/* Returns the key of the walk's origin, or 0 if it could not be recorded. */
static __always_inline u64 find_origin(struct walk *walk, u64 image)
{
    struct origin origin = {walk->stack.id, image, .function = walk->notes[NOTE_FUNCTION]};
    u64 key = mix(mix(origin.stack, image), origin.function) | 1;

    if (origins.lookup(&key))
        return key;
    if (publish_stack(walk)) {
        origins.insert(&key, &origin);
        if (origins.lookup(&key))
            return key;
    }
    COUNT_DROP(dropped_stacks);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();

    if (!walk)
        return 0;

    struct block_key key = {walk->notes[NOTE_ADDRESS], walk->purpose};
    struct heap_usage *totals = usage_of(key.image);
    struct block block = {walk->notes[NOTE_SIZE], walk->notes[NOTE_TIME]};

    if (!totals)
        return 0;
    block.origin = find_origin(walk, key.image);
    add_block(totals, &key, &block);
    ADD(totals->walks, 1);
    if (totals->walks % TIME_ONE_WALK_IN == 0) {
        ADD(totals->timed_walks, 1);
        ADD(totals->walk_ns, bpf_ktime_get_ns() - block.time);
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

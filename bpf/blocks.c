/* The table of outstanding heap blocks, and the totals of each stack that holds some. */

BPF_F_TABLE("hash", struct block_key, struct block, blocks, CAPACITY(1 << 22, 1 << 21), ON_DEMAND);
/* A larger table, which Python adds when the first fills up. Its buckets alone are 256 MB. */
BPF_ARRAY_OF_MAPS(more_blocks, "blocks", 1);
BPF_F_TABLE("hash", u64, struct origin, origins, CAPACITY(1 << 19, 1 << 17), ON_DEMAND);
BPF_F_TABLE("hash", u64, struct heap_level, levels, CAPACITY(16384, 1024), ON_DEMAND);
BPF_F_TABLE("percpu_hash", u64, struct heap_usage, usage, CAPACITY(16384, 1024), ON_DEMAND);

#define EEXIST 17

struct heap {
    struct heap_usage *usage;
    struct heap_level *level;
};

static __always_inline bool find_heap(struct heap *heap, u64 image)
{
    struct heap_usage no_usage = {0};
    struct heap_level no_level = {0};

    heap->usage = usage.lookup_or_try_init(&image, &no_usage);
    heap->level = levels.lookup_or_try_init(&image, &no_level);
    if (heap->usage && heap->level)
        return true;
    COUNT_DROP(dropped_events);
    return false;
}

static __always_inline void *second_table(void)
{
    int zero = 0;

    return more_blocks.lookup(&zero);
}

/* The bytes that a sampled block stands for: size / (1 - exp(-size / rate)), to within 5%. That
 * serves for the trend and the peak. Python scales the reported figures exactly.
 */
static __always_inline u64 weight_of(u64 size)
{
    struct control *settings = get_control();
    u64 rate = settings ? settings->sample_rate : 0;

    if (size >= 3 * rate)
        return size;
    return rate + size / 2 + size * size / (13 * rate);
}

static __always_inline void account(struct heap *heap, struct block *block, s64 sign)
{
    u64 key = block->origin;
    struct origin *origin = origins.lookup(&key);
    struct heap_level *level = heap->level;
    s64 change = sign * weight_of(block->size);

    if (origin) {
        /* This is its first change since the peak. */
        if (origin->peak != level->peak) {
            origin->peak = level->peak;
            origin->bytes_at_peak = origin->bytes;
        }
        ADD(origin->bytes, change);
    }
    ADD(heap->usage->blocks, sign);
    ADD(level->bytes, change);
    if (sign > 0 && level->bytes > level->peak) {
        level->peak = level->bytes;
        level->peak_time = block->time;
    }
}

static __always_inline bool remove_block(struct heap *heap, struct block_key *key,
                                         struct block *removed)
{
    struct block *block = blocks.lookup(key);
    void *second = NULL;

    if (!block && (second = second_table()))
        block = bpf_map_lookup_elem(second, key);
    if (!block)
        return false;
    *removed = *block;
    if (second ? bpf_map_delete_elem(second, key) : blocks.delete(key)) {
        COUNT_DROP(dropped_events);
        return false;
    }
    account(heap, removed, -1);
    return true;
}

static __always_inline void add_block(struct heap *heap, struct block_key *key, struct block *block)
{
    void *second = second_table();
    struct block stale;

    /* The address is in a table already if its block was freed by a path with no probe. */
    int error = second ? -EEXIST : blocks.insert(key, block);
    if (error == -EEXIST) {
        remove_block(heap, key, &stale);
        error = second ? bpf_map_update_elem(second, key, block, BPF_NOEXIST)
                       : blocks.insert(key, block);
    }
    if (error)
        COUNT_DROP(dropped_allocations);
    else
        account(heap, block, 1);
}

/* Returns the key of the walk's origin, or 0 if it could not be recorded. */
static __always_inline u64 find_origin(struct walk *walk, u64 image, u64 function)
{
    struct origin origin = {walk->stack.id, image, .function = function};
    u64 key = mix(mix(origin.stack, image), function) | 1;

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

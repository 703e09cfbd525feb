/* The table of outstanding heap blocks, and the totals of each stack that holds some. */

#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "stacks/unwind.c"

BPF_F_TABLE("hash", struct block_key, struct block, blocks, CAPACITY(1 << 22, 1 << 21), ON_DEMAND);
/* A larger table, which Python adds when the first fills up. Its buckets alone are 256 MB. */
BPF_ARRAY_OF_MAPS(more_blocks, "blocks", 1);
BPF_F_TABLE("hash", u64, struct origin, origins, CAPACITY(1 << 19, 1 << 17), ON_DEMAND);
BPF_F_TABLE("hash", u64, struct heap_level, levels, CAPACITY(16384, 1024), ON_DEMAND);
BPF_F_TABLE("percpu_hash", u64, struct heap_usage, usage, CAPACITY(16384, 1024), ON_DEMAND);

#define EEXIST 17
#define MAX_VACANCIES 65536

/* Returns an address space's counters on this CPU. Its level is made first, and outlasts them. */
static __always_inline struct heap_usage *usage_of(u64 mm_id)
{
    struct heap_usage *found = usage.lookup(&mm_id);

    if (!found) {
        struct heap_usage no_usage = {0};
        struct heap_level no_level = {0};

        if (levels.lookup_or_try_init(&mm_id, &no_level))
            found = usage.lookup_or_try_init(&mm_id, &no_usage);
        if (!found)
            COUNT_DROP(dropped_events);
    }
    return found;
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
    struct settings *settings = get_settings();
    u64 rate = settings ? settings->sample_rate : 0;

    if (size >= 3 * rate)
        return size;
    return rate + size / 2 + size * size / (13 * rate);
}

static __always_inline void account(struct heap_usage *used, struct heap_level *level,
                                    struct block *block, s64 sign)
{
    u64 key = block->origin;
    struct origin *origin = origins.lookup(&key);
    s64 change = sign * weight_of(block->size);

    if (origin) {
        /* This is its first change since the peak. */
        if (origin->peak != level->peak) {
            origin->peak = level->peak;
            origin->bytes_at_peak = origin->bytes;
        }
        ADD(origin->bytes, change);
        if (block->size < origin->smallest)
            origin->smallest = block->size;
        if (block->size > origin->largest)
            origin->largest = block->size;
    }
    ADD(used->blocks, sign);
    ADD(level->bytes, change);
    if (sign > 0 && level->bytes > level->peak) {
        level->peak = level->bytes;
        level->peak_time = block->time;
    }
}

/* Also gives the second table, if there is one and the first lacks the key. */
static __always_inline struct block *find_entry(struct block_key *key, void **second)
{
    struct block *entry = blocks.lookup(key);

    *second = entry ? NULL : second_table();
    return *second ? bpf_map_lookup_elem(*second, key) : entry;
}

/* An allocator soon hands an address out again, so some entries are left vacant for that. */
static __always_inline bool remove_block(struct heap_usage *used, struct block_key *key,
                                         struct block *removed)
{
    void *second;
    struct block *entry = find_entry(key, &second);
    struct heap_level *level;

    if (!entry || entry->time == VACANT || !(level = levels.lookup(&key->mm_id)))
        return false;
    *removed = *entry;
    if (level->vacancies < MAX_VACANCIES) {
        entry->time = VACANT;
        ADD(level->vacancies, 1);
    } else if (second ? bpf_map_delete_elem(second, key) : blocks.delete(key)) {
        COUNT_DROP(dropped_events);
        return false;
    }
    account(used, level, removed, -1);
    return true;
}

static __always_inline void add_block(struct heap_usage *used, struct block_key *key,
                                      struct block *block)
{
    void *second;
    struct block *entry = find_entry(key, &second);
    struct heap_level *level = levels.lookup(&key->mm_id);

    if (!level)
        return;
    if (entry) {
        /* An entry is still in use if its block was freed by a path with no probe. */
        if (entry->time == VACANT) {
            ADD(level->vacancies, -1);
        } else {
            ADD(used->unseen_frees, 1);
            account(used, level, entry, -1);
        }
        entry->size = block->size;
        entry->origin = block->origin;
        /* Python may be reading, so the entry counts only once it is whole. */
        asm volatile("" : : : "memory");
        entry->time = block->time;
    } else {
        int error = second ? bpf_map_update_elem(second, key, block, BPF_NOEXIST)
                           : blocks.insert(key, block);

        /* Two threads can fault on one page together. The first one counts. */
        if (error && error != -EEXIST)
            COUNT_DROP(dropped_allocations);
        if (error)
            return;
    }
    account(used, level, block, 1);
}

/* Returns the key of the walk's origin, or 0 if it could not be recorded. */
static __always_inline u64 find_origin(struct walk *walk, u64 mm_id, u64 function)
{
    struct origin origin = {walk->stack.id, mm_id, .function = function, .smallest = -1};
    u64 key = mix(mix(origin.stack, mm_id), function) | 1;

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

/* The top levels of a process's x86-64 page tables, which tell where it has touched nothing. */

#define PUD_SHIFT 30
#define LEVEL_BITS 9
#define MAX_LEVELS 3
#define ENTRY_PRESENT 1
#define ENTRY_ADDRESS 0x000ffffffffff000

BPF_ARRAY(page_table_symbols, struct page_table_symbols, 1);

/* For the task whose /proc folder is open as args[0]. Returns N if it has no page in the aligned
 * 2**N bytes around the address args[1], and 0 if it may have some in that GiB.
 */
int ask_emptiness(struct bpf_raw_tracepoint_args *context)
{
    u32 zero = 0;
    struct page_table_symbols *symbols = page_table_symbols.lookup(&zero);

    if (!symbols)
        return 0;

    u64 direct_map = read_u64(symbols->page_offset_base);
    u64 shift = read_u32(symbols->pgdir_shift) ?: PUD_SHIFT + LEVEL_BITS;
    u64 mask = ENTRY_ADDRESS & (read_u64(symbols->physical_mask) ?: ENTRY_ADDRESS);
    u64 mm = read_u64(task_of_folder(context->args[0]) + OFFSET_task_struct__mm);
    u64 table = read_u64(mm + OFFSET_mm_struct__pgd);

    for (int level = 0; level < MAX_LEVELS && direct_map; level++, shift -= LEVEL_BITS) {
        u64 index = context->args[1] >> shift & (1 << LEVEL_BITS) - 1, entry;

        if (bpf_probe_read_kernel(&entry, sizeof entry, (void *)(table + 8 * index)))
            return 0;
        if (!entry)
            return shift;
        if (shift <= PUD_SHIFT || !(entry & ENTRY_PRESENT))
            return 0;
        table = direct_map + (entry & mask);
    }
    return 0;
}

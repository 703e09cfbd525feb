/* The top levels of a process's page tables, which tell where it has touched nothing. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"

BPF_ARRAY(page_table_symbols, struct page_table_symbols, 1);

/* For the task whose /proc folder is open as args[0]. Returns N if it has no page in the aligned
 * 2**N bytes around the address args[1], and 0 if it may have some in that GiB.
 */
int query_emptiness(struct bpf_raw_tracepoint_args *context)
{
    u32 zero = 0;
    struct page_table_symbols *symbols = page_table_symbols.lookup(&zero);

    if (!symbols)
        return 0;

    u64 mm = read_u64(task_of_folder(context->args[0]) + OFFSET_task_struct__mm);
    return empty_bits_at(mm, context->args[1], symbols->addresses);
}

/* `rss --stacks`: notes which stack touched each page first. Python asks later which remain. */

#define FAULT_ON_WRITE 2
#define USER_ADDRESS_END (1ULL << 56)

static __always_inline void note_fault(struct bpf_raw_tracepoint_args *context)
{
    u64 page = context->args[0] & ~(PAGE_SIZE - 1ULL);

    if (page < USER_ADDRESS_END && current_process() && recording())
        walk_current_thread(context, context->args[2] & FAULT_ON_WRITE ? PAGE_SIZE : 0, page);
}

int on_page_fault_user(struct bpf_raw_tracepoint_args *context)
{
    note_fault(context);
    return 0;
}

/* As when read() fills a new buffer. With faults disabled, as in a BPF helper, none comes in. */
int on_page_fault_kernel(struct bpf_raw_tracepoint_args *context)
{
    /* The read of this count disables faults once itself. */
    if (read_u32(bpf_get_current_task() + OFFSET_task_struct__pagefault_disabled) <= 1)
        note_fault(context);
    return 0;
}

int walked(void *context)
{
    struct walk *walk = current_walk();
    struct process *process = current_process();
    struct heap_usage *used;

    if (!walk || !process || !(used = usage_of(process->image)))
        return 0;

    struct block_key key = {walk->notes[0], process->image};
    struct block block = {walk->purpose, bpf_ktime_get_ns(), find_origin(walk, key.image, 0)};

    add_block(used, &key, &block);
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
    forget_thread(current_process());
    return 0;
}

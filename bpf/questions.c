/* Programs that Python runs in its own context, to learn what /proc does not tell. */

BPF_ARRAY(answers, struct answer, 1);

static __always_inline struct answer *get_answer(void)
{
    u32 zero = 0;

    return answers.lookup(&zero);
}

/* Fills in the control block's facts about memtrace itself. */
int ask_self(struct bpf_raw_tracepoint_args *context)
{
    struct control *settings = get_control();
    u64 task = bpf_get_current_task();
    u64 registers = (u64)task_registers(typed_current_task());

    if (!settings)
        return 0;
    settings->pid_level = namespace_level(task);
    settings->pid_namespace = read_u64(visible_pid(task) + OFFSET_upid__ns);
    settings->registers_offset = registers;
    *(volatile u64 *)&settings->registers_offset -= read_u64(task + OFFSET_task_struct__stack);
    return 1;
}

/* Describes the task whose /proc folder is open as args[0], and its mapping at args[1]. */
int ask_task(struct bpf_raw_tracepoint_args *context)
{
    struct answer *answer = get_answer();
    struct control *settings = get_control();
    u64 task = task_of_folder(context->args[0]);
    struct pt_regs registers;

    if (!answer || !settings || !task)
        return 0;

    u64 mm = read_u64(task + OFFSET_task_struct__mm);
    u64 stack = read_u64(task + OFFSET_task_struct__stack);
    if (!mm)
        return 0;
    answer->global_pid = read_u32(task + OFFSET_task_struct__tgid);
    answer->global_tid = read_u32(task + OFFSET_task_struct__pid);
    answer->image = image_of(mm);
    answer->is_oom_victim = is_oom_victim(task);
    bpf_probe_read_kernel(&registers, sizeof registers,
                          (void *)(stack + settings->registers_offset));
    set_cursor(&answer->cursor, &registers, true);
    *(struct pt_regs *)answer->registers = registers;
    answer->thread_pointer = thread_pointer_of(task);
    describe_vma(mm, find_vma(mm, context->args[1]), &answer->mapping);
    return 1;
}

/* Spells out the path of the dentry args[0] on the mount args[1]. */
int ask_path(struct bpf_raw_tracepoint_args *context)
{
    struct answer *answer = get_answer();

    if (!answer)
        return 0;
    read_path(context->args[0], context->args[1], &answer->path);
    return 1;
}

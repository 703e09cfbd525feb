/* Programs that Python runs in its own context, to learn what /proc does not tell. */

#include "arch.h"
#include "kernel.h"
#include "shared.h"
#include "core/events.c"
#include "core/mappings.c"
#include "core/paths.c"

BPF_ARRAY(answers, struct answer, 1);

static __always_inline struct answer *get_answer(void)
{
    u32 zero = 0;

    return answers.lookup(&zero);
}

/* Fills in the struct tracer. */
int query_self(struct bpf_raw_tracepoint_args *context)
{
    struct tracer *tracer = get_tracer();
    u64 task = bpf_get_current_task();
    u64 registers = (u64)task_registers(typed_current_task());

    if (!tracer)
        return 0;
    tracer->pid_level = namespace_level(task);
    tracer->pid_namespace = read_u64(visible_pid(task) + OFFSET_upid__ns);
    tracer->registers_offset = registers;
    *(volatile u64 *)&tracer->registers_offset -= read_u64(task + OFFSET_task_struct__stack);
    return 1;
}

/* Describes the task whose /proc folder is open as args[0], and its mapping at args[1]. */
int query_task(struct bpf_raw_tracepoint_args *context)
{
    struct answer *answer = get_answer();
    struct tracer *tracer = get_tracer();
    u64 task = task_of_folder(context->args[0]);
    struct pt_regs registers;

    if (!answer || !tracer || !task)
        return 0;

    u64 mm = read_u64(task + OFFSET_task_struct__mm);
    u64 stack = read_u64(task + OFFSET_task_struct__stack);
    if (!mm)
        return 0;
    answer->global_pid = read_u32(task + OFFSET_task_struct__tgid);
    answer->global_tid = read_u32(task + OFFSET_task_struct__pid);
    answer->mm_id = id_of_mm(mm);
    answer->is_oom_victim = is_oom_victim(task);
    bpf_probe_read_kernel(&registers, sizeof registers,
                          (void *)(stack + tracer->registers_offset));
    set_cursor(&answer->cursor, &registers, true);
    _Static_assert(sizeof registers <= sizeof answer->registers, "MAX_REGISTERS is too low");
    *(struct pt_regs *)answer->registers = registers;
    answer->thread_pointer = thread_pointer_of(task);
    describe_vma(mm, find_vma(mm, context->args[1]), &answer->mapping);
    return 1;
}

/* Spells out the path of the dentry args[0] on the mount args[1]. */
int query_path(struct bpf_raw_tracepoint_args *context)
{
    struct answer *answer = get_answer();

    if (!answer)
        return 0;
    read_path(context->args[0], context->args[1], &answer->path);
    return 1;
}

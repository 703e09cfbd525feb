/* What is particular to x86-64: registers, signal frames, system calls, an address space's id. */

/* Offsets in the ucontext_t at the stack pointer of a signal's return trampoline. */
#define SIGNAL_FRAME_DI 104
#define SIGNAL_FRAME_BP 120
#define SIGNAL_FRAME_BX 128
#define SIGNAL_FRAME_SP 160
#define SIGNAL_FRAME_PC 168

#define PC_OFFSET offsetof(struct pt_regs, ip)
#define SP_OFFSET offsetof(struct pt_regs, sp)
#define STACK_POINTER(registers) ((registers)->sp)

/* The kernel numbers address spaces for its TLB, and never reuses a number. */
#define IMAGE_OFFSET (OFFSET_mm_struct__context + OFFSET_mm_context_t__ctx_id)

static __always_inline u64 image_of(u64 mm)
{
    return read_u64(mm + IMAGE_OFFSET);
}

/* The verifier allows a direct load only at a fixed offset, so the usual registers have one. */
static __always_inline u64 register_at(struct pt_regs *registers, u8 offset)
{
    u64 first_argument = registers->di, result = registers->ax, sp = registers->sp;

    OPAQUE(first_argument);
    OPAQUE(result);
    OPAQUE(sp);
    if (offset == SP_OFFSET)
        return sp;
    if (offset == offsetof(struct pt_regs, di))
        return first_argument;
    return offset == offsetof(struct pt_regs, ax) ? result : read_u64((u64)registers + offset);
}

static __always_inline u64 vdso_of(u64 mm)
{
    return read_u64(mm + OFFSET_mm_struct__context + OFFSET_mm_context_t__vdso);
}

static __always_inline void set_cursor(struct cursor *cursor, struct pt_regs *registers, bool exact)
{
    cursor->pc = registers->ip;
    cursor->sp = registers->sp;
    cursor->di = registers->di;
    cursor->bp = (struct saved_register){registers->bp, REGISTER_KNOWN};
    cursor->bx = (struct saved_register){registers->bx, REGISTER_KNOWN};
    cursor->exact = exact;
}

#define CALL_CLOSE 3
#define CALL_MMAP 9
#define CALL_EXECVE 59
#define TS_COMPAT 2

/* Returns the number of the system call that these saved registers made. */
static __always_inline u64 read_call_arguments(u64 saved, u64 *arguments)
{
    struct pt_regs registers;

    bpf_probe_read_kernel(&registers, sizeof registers, (void *)saved);
    arguments[0] = registers.di;
    arguments[1] = registers.si;
    arguments[2] = registers.dx;
    arguments[3] = registers.r10;
    arguments[4] = registers.r8;
    arguments[5] = registers.r9;
    return registers.orig_ax;
}

/* Such a call has other numbers and other registers. */
static __always_inline bool in_32_bit_call(u64 task)
{
    return read_u32(task + OFFSET_task_struct__thread_info + OFFSET_thread_info__status) &
           TS_COMPAT;
}

static __always_inline u32 page_fault_error_code(u64 task)
{
    return read_u32(task + OFFSET_task_struct__thread + OFFSET_thread_struct__error_code);
}

/* Whether these saved registers are those of clone, fork, vfork, execve, execveat or clone3. */
static __always_inline bool is_start_of_task(u64 saved)
{
    u64 number = read_u64(saved + offsetof(struct pt_regs, orig_ax));

    return (number >= 56 && number <= CALL_EXECVE) || number == 322 || number == 435;
}

/* Whether a conditional jump with this condition code would be taken. */
static __always_inline bool condition_holds(struct pt_regs *registers, u64 code)
{
    u64 flags = registers->flags;
    u64 carry = flags & 1, parity = flags >> 2 & 1, zero = flags >> 6 & 1;
    u64 sign = flags >> 7 & 1, overflow = flags >> 11 & 1, less = sign ^ overflow;
    u64 holding = overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 |
                  parity << 5 | less << 6 | (less | zero) << 7;

    /* An odd code is the opposite of the even one before it. */
    return ((holding >> (code >> 1)) ^ code) & 1;
}

static __always_inline u64 thread_pointer_of(u64 task)
{
    return read_u64(task + OFFSET_task_struct__thread + OFFSET_thread_struct__fsbase);
}

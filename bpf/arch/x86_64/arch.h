/* All that the programs know of x86-64. Another processor has a header with the same names. */

#include "kernel.h"
#include "shared.h"

/* The registers that the kernel saves on entry, in the order of its user ABI. */
struct pt_regs {
    unsigned long r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
    unsigned long orig_ax, ip, cs, flags, sp, ss;
};

/* A call pushes this much. */
#define RETURN_ADDRESS_BYTES 8
#define KERNEL_STACK_BYTES 16384
#define USER_ADDRESS_END (1ULL << 56)

/* Offsets in the ucontext_t at the stack pointer of a signal's return trampoline. */
#define SIGNAL_FRAME_LINK 104
#define SIGNAL_FRAME_FP 120
#define SIGNAL_FRAME_BASE 128
#define SIGNAL_FRAME_SP 160
#define SIGNAL_FRAME_PC 168

#define PC_OFFSET offsetof(struct pt_regs, ip)
#define SP_OFFSET offsetof(struct pt_regs, sp)
#define STACK_POINTER(registers) ((registers)->sp)

/* The kernel numbers address spaces for its TLB, and never reuses a number. */
#define MM_ID_OFFSET (OFFSET_mm_struct__context + OFFSET_mm_context_t__ctx_id)

static __always_inline u64 id_of_mm(u64 mm)
{
    return read_u64(mm + MM_ID_OFFSET);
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
    cursor->link = registers->di;
    cursor->fp = (struct saved_register){registers->bp, REGISTER_KNOWN};
    cursor->base = (struct saved_register){registers->bx, REGISTER_KNOWN};
    cursor->exact = exact;
}

/* For a probe at the opening of a function: points the cursor at the function's caller. */
static __always_inline void set_caller_cursor(struct cursor *cursor, struct pt_regs *registers)
{
    set_cursor(cursor, registers, false);
    bpf_probe_read_user(&cursor->pc, 8, (void *)cursor->sp);
    cursor->sp += RETURN_ADDRESS_BYTES;
}

/* A stub of the PLT has 16 bytes, and has pushed one word from `push_end` on. */
static __always_inline u64 pushed_by_plt_stub(u64 pc, u8 push_end)
{
    return pc % 16 >= push_end ? 8 : 0;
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

#define FAULT_ON_WRITE 2
#define FAULT_ON_FETCH 16

/* Takes the error code of a page fault. */
static __always_inline enum access access_of(u64 code)
{
    if (code & FAULT_ON_FETCH)
        return ACCESS_EXECUTE;
    return code & FAULT_ON_WRITE ? ACCESS_WRITE : ACCESS_READ;
}

static __always_inline enum access last_fault_access(u64 task)
{
    u64 thread = task + OFFSET_task_struct__thread;
    return access_of(read_u32(thread + OFFSET_thread_struct__error_code));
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

#define PUD_SHIFT 30
#define LEVEL_BITS 9
#define MAX_LEVELS 3
#define ENTRY_PRESENT 1
#define ENTRY_ADDRESS 0x000ffffffffff000

/* Walks the top page tables. `symbols` are page_offset_base, pgdir_shift and physical_mask. */
static __always_inline int empty_bits_at(u64 mm, u64 address, u64 *symbols)
{
    u64 direct_map = read_u64(symbols[0]);
    u64 shift = read_u32(symbols[1]) ?: PUD_SHIFT + LEVEL_BITS;
    u64 mask = ENTRY_ADDRESS & (read_u64(symbols[2]) ?: ENTRY_ADDRESS);
    u64 table = read_u64(mm + OFFSET_mm_struct__pgd);

    for (int level = 0; level < MAX_LEVELS && direct_map; level++, shift -= LEVEL_BITS) {
        u64 index = address >> shift & ((1 << LEVEL_BITS) - 1), entry;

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

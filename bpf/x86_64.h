/* What the programs know about x86-64: registers, signal frames and the address space's id. */

/* Offsets in the ucontext_t at the stack pointer of a signal's return trampoline. */
#define SIGNAL_FRAME_DI 104
#define SIGNAL_FRAME_BP 120
#define SIGNAL_FRAME_BX 128
#define SIGNAL_FRAME_SP 160
#define SIGNAL_FRAME_PC 168

#define STACK_POINTER(registers) ((registers)->sp)
#define RETURN_VALUE(registers) ((registers)->ax)

/* The kernel numbers address spaces for its TLB, and never reuses a number. */
static __always_inline u64 image_of(u64 mm)
{
    return read_u64(mm + OFFSET_mm_struct__context + OFFSET_mm_context_t__ctx_id);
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

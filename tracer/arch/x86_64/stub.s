# Maps the gate, in a thread of the target. target_code.py fills in the saved registers.
#
# memtrace puts the thread's registers back itself, after the last system call. But if memtrace
# dies first, the stub does that and the thread goes on. No instruction here changes a flag, and a
# call that fails only makes the later ones fail.

    .include "gate_layout.s"
    .set SYS_close, 3
    .set SYS_mmap, 9
    .set SYS_rt_sigprocmask, 14
    .set SYS_memfd_create, 319
    .intel_syntax noprefix
    .text

.macro system number
    mov eax, \number
    syscall
.endm

    # No handler may run in here. The old mask goes below the red zone.
    mov edi, 2                      # SIG_SETMASK
    lea rsi, [rip + all_signals]
    lea rdx, [rsp - 256]
    mov r10d, 8
    system SYS_rt_sigprocmask

    mov edi, 0
    mov esi, TOTAL_BYTES
    mov edx, 3                      # PROT_READ | PROT_WRITE
    mov r10d, 0x22                  # MAP_PRIVATE | MAP_ANONYMOUS
    mov r8, -1
    mov r9d, 0
    system SYS_mmap
    mov r8, rax

    lea rdi, [rip + name]
    mov esi, 1                      # MFD_CLOEXEC
    system SYS_memfd_create

    mov rdi, r8
    mov r8, rax
    mov esi, CODE_BYTES
    mov edx, 5                      # PROT_READ | PROT_EXEC
    mov r10d, 0x12                  # MAP_PRIVATE | MAP_FIXED
    system SYS_mmap

    mov rdi, r8
    system SYS_close

    mov edi, 2
    lea rsi, [rsp - 256]
    mov edx, 0
    mov r10d, 8
    system SYS_rt_sigprocmask
done:
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    movabs \register, 0
    .set saved_\register, . - 8
    .endr
    jmp [rip + saved_rip]

all_signals:
    .quad -1
saved_rip:
    .quad 0
name:
    .asciz "memtrace-gate"

"""What memtrace knows about an x86-64 process: its registers and a little of its code."""

import ctypes

# Two functions that return 1. The kernel emulates `push`, and single-steps `mov`.
STEPPED_FUNCTION = b"\xb8\x01\x00\x00\x00\xc3"
EMULATED_FUNCTION = b"\x50\x58" + STEPPED_FUNCTION

# The order of struct pt_regs, which struct user_regs_struct extends.
REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8"),
    *("rax", "rcx", "rdx", "rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss"),
    *("fs_base", "gs_base", "ds", "es", "fs", "gs"),
)


class Registers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in REGISTERS)


# Where a system call takes its arguments, and the length of its instruction.
CALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
SYSCALL_BYTES = 2
# In place of the call's number, while a thread is in the kernel for another reason.
NO_CALL = 2**64 - 1


def register_offset(name: str) -> int:
    """Where BPF finds this register in a struct pt_regs."""
    return 8 * REGISTERS.index(name)


# A process's addresses have this many bits. A program may keep a tag in those above.
ADDRESS_BITS = 47
# A function may keep values this far below its stack pointer.
RED_ZONE = 128
# In a ucontext_t: how many words lie between the saved stack pointer and `fpregs`.
FLOATING_POINT_AFTER_SP = 8
# What a caller expects to survive a system call: its own registers, and the arguments.
LIVE_IN_SYSTEM_CALL = ("rbx", "rbp", "r12", "r13", "r14", "r15", *CALL_ARGUMENTS)

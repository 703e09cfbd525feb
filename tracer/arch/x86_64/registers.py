"""A thread's registers, by what they mean."""

import ctypes
from typing import Any

# The order of struct pt_regs, which struct user_regs_struct extends.
REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8"),
    *("rax", "rcx", "rdx", "rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss"),
    *("fs_base", "gs_base", "ds", "es", "fs", "gs"),
)
# The ptrace requests for them, and the sets of vector registers: XSAVE, or else SSE alone.
GET_REGISTERS, SET_REGISTERS = 12, 13
VECTOR_REGISTER_SETS = (0x202, 2)

_CALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
# What a caller expects to survive a system call: its own registers, and the arguments.
_LIVE_IN_CALL = ("rbx", "rbp", "r12", "r13", "r14", "r15", *_CALL_ARGUMENTS)
_SYSCALL_BYTES, _BREAKPOINT_BYTES = 2, 1
# In place of the call's number, while a thread is in the kernel for another reason.
_NO_CALL = 2**64 - 1
_USER_CODE_64 = 0x33


def _alias(register: str) -> Any:
    return property(
        lambda self: getattr(self, register), lambda self, value: setattr(self, register, value)
    )


class Registers(ctypes.Structure):
    """A struct user_regs_struct. Code outside `arch` uses no register's own name."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in REGISTERS)

    pc, sp, thread_pointer = _alias("rip"), _alias("rsp"), _alias("fs_base")
    call_number = _alias("orig_rax")

    @property
    def is_in_call(self) -> bool:
        return bool(self.orig_rax < 2**63)

    @property
    def is_64_bit(self) -> bool:
        return bool(self.cs == _USER_CODE_64)

    @property
    def result(self) -> int:
        """The system call's result so far: a count, or a negative error."""
        return ctypes.c_int64(self.rax).value

    @result.setter
    def result(self, value: int) -> None:
        self.rax = value % 2**64

    @property
    def arguments(self) -> tuple[int, ...]:
        return tuple(getattr(self, name) for name in _CALL_ARGUMENTS)

    @property
    def live_values(self) -> list[int]:
        """The values that the thread may still use."""
        return [getattr(self, name) for name in (_LIVE_IN_CALL if self.is_in_call else REGISTERS)]

    def copy(self) -> Registers:
        return Registers.from_buffer_copy(self)

    def set_argument(self, position: int, value: int) -> None:
        setattr(self, _CALL_ARGUMENTS[position], value)

    def leave_call(self) -> None:
        """Keeps the kernel from restarting the system call, whatever its result is."""
        self.orig_rax = _NO_CALL

    def repeat_call(self, number: int) -> None:
        """Goes back to the system call instruction, which then makes the call of that number."""
        self.result = number
        self.pc -= _SYSCALL_BYTES
        self.leave_call()

    def repeat_breakpoint(self) -> None:
        self.pc -= _BREAKPOINT_BYTES


def register_offset(name: str) -> int:
    """Returns where BPF finds this register in a struct pt_regs."""
    return 8 * REGISTERS.index(name)

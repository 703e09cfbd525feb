"""From the kernel's record of a fault to the capture's."""

import ctypes
import os
import signal
from typing import Any

from tracer.abi import const
from tracer.capture.children import Fault, Sender
from tracer.capture.signals import signal_code, signal_name

_SEGV_MAPERR, _SI_KERNEL = 1, 128
_PAGE_FAULT_WRITE, _PAGE_FAULT_FETCH = 2, 16
# vm.mmap_min_addr keeps this much unmapped.
_NULL_REGION = 65536
# A call or a push faults just below the stack pointer, and a large frame anywhere above it.
_BELOW_SP, _ABOVE_SP = 4096, 2**20


def task_name(name: Any) -> str:
    return os.fsdecode(ctypes.string_at(name.text, const.TASK_NAME).partition(b"\0")[0])


def fault_of(fault: Any, pid: int) -> Fault:
    """Takes a struct fault."""
    name, code = signal_name(fault.signal), signal_code(fault.signal, fault.code)
    if fault.code <= 0:
        sender = fault.sender
        if sender.signal == fault.signal and sender.pid != pid:
            return Fault(name, code, sender=Sender(sender.pid, task_name(sender.name), sender.uid))
        return Fault(name, code)
    if fault.code == _SI_KERNEL or fault.signal == signal.SIGSYS:
        return Fault(name, code)
    if fault.signal not in (signal.SIGSEGV, signal.SIGBUS):
        return Fault(name, code, fault.address)
    access = "writing" if fault.error_code & _PAGE_FAULT_WRITE else "reading"
    if fault.error_code & _PAGE_FAULT_FETCH:
        access = "executing"
    return Fault(name, code, fault.address, access, _place(fault, access))


def is_stack_overflow(fault: Any) -> bool:
    distance = fault.address - fault.sp
    if fault.signal != signal.SIGSEGV or fault.code <= 0:
        return False
    if _is_guard_marker(fault):
        return bool(-_BELOW_SP <= distance < _ABOVE_SP)
    if fault.address_flags & const.VM_READ:
        return False
    return bool(-_BELOW_SP <= distance < (0 if fault.sp_flags & const.VM_WRITE else _ABOVE_SP))


def _is_guard_marker(fault: Any) -> bool:
    """A page under MADV_GUARD_INSTALL is part of a readable mapping, and faults as if unmapped."""
    is_readable = fault.address_flags != const.NOT_MAPPED and fault.address_flags & const.VM_READ
    return bool(fault.signal == signal.SIGSEGV and fault.code == _SEGV_MAPERR and is_readable)


def _place(fault: Any, access: str) -> str:
    flags = fault.address_flags
    if fault.address < _NULL_REGION:
        return "null page"
    if is_stack_overflow(fault):
        return "stack guard"
    if flags == const.NOT_MAPPED:
        return "unmapped"
    if fault.signal == signal.SIGBUS:
        return "past the end of a mapped file"
    if _is_guard_marker(fault) or not flags & (const.VM_READ | const.VM_WRITE | const.VM_EXEC):
        return "mapped with no access"
    return "not executable" if access == "executing" else "read-only"

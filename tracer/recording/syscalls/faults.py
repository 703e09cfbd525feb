"""From the kernel's record of a fault to the capture's."""

import ctypes
import os
import signal
from typing import Any

from tracer.abi import const
from tracer.capture.model.children import Access, Fault, FaultPlace, Sender
from tracer.signals import signal_code, signal_name

_SEGV_MAPERR, _SI_KERNEL = 1, 128
_ACCESSES = {
    const.ACCESS_READ: Access.READING,
    const.ACCESS_WRITE: Access.WRITING,
    const.ACCESS_EXECUTE: Access.EXECUTING,
}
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
    access = _ACCESSES[fault.access]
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


def _place(fault: Any, access: Access) -> FaultPlace:
    flags = fault.address_flags
    if fault.address < _NULL_REGION:
        return FaultPlace.NULL_PAGE
    if is_stack_overflow(fault):
        return FaultPlace.STACK_GUARD
    if flags == const.NOT_MAPPED:
        return FaultPlace.UNMAPPED
    if fault.signal == signal.SIGBUS:
        return FaultPlace.PAST_END_OF_FILE
    if _is_guard_marker(fault) or not flags & (const.VM_READ | const.VM_WRITE | const.VM_EXEC):
        return FaultPlace.NO_ACCESS
    return FaultPlace.NOT_EXECUTABLE if access == Access.EXECUTING else FaultPlace.READ_ONLY

"""Hides from a thread that ptrace has woken it in a system call."""

import contextlib
import errno
import math
import struct
import time
from dataclasses import dataclass
from pathlib import Path

from tracer.target.call_numbers import CALL_NAMES
from tracer.target.process import Process, read_status
from tracer.target.ptrace import Tracee
from tracer.target.x86_64 import Registers

_RESTART_UNLESS_HANDLED = -514 % 2**64
_INTERRUPTED = -errno.EINTR % 2**64
# The register with a call's time-out, and what the call returns when that is over.
_TIME_OUTS = {
    **dict.fromkeys(("epoll_wait", "epoll_pwait", "epoll_pwait2"), ("r10", 0)),
    "io_getevents": ("r8", 0),
    "rt_sigtimedwait": ("rdx", -errno.EAGAIN),
    "semtimedop": ("r10", -errno.EAGAIN),
}
_IN_MILLISECONDS = ("epoll_wait", "epoll_pwait")
# A stop makes these fail with EINTR, though no handler ran: see signal(7).
_NOT_RESTARTED = {
    *_TIME_OUTS,
    *("semop", "io_uring_enter", "accept", "accept4", "read", "readv", "recvfrom", "recvmsg"),
    *("recvmmsg", "write", "writev", "sendto", "sendmsg", "sendmmsg"),
}
# Going back to sleep is one switch, and the next stop is another.
_SWITCHES_IN_ONE_WAIT = 2


def restart_call(tracee: Tracee) -> None:
    """Has the kernel restart the call that the stop cut short. Its time-out starts again."""
    if registers := _interrupted(tracee):
        registers.rax = _RESTART_UNLESS_HANDLED
        tracee.set_registers(registers)


@dataclass(frozen=True)
class Restart:
    """A call that was restarted: the thread's switches until then, and when its time is over."""

    switches: int
    deadline: float


def hide_ignored_signal(tracee: Tracee, last: Restart | None) -> Restart | None:
    """A signal that is ignored wakes a thread only if it is traced.

    Such signals may come faster than the call's time-out, so it is not restarted for ever.
    """
    assert tracee.stop
    if not (registers := _interrupted(tracee)):
        return None
    status = read_status(Path(f"/proc/{tracee.tid}"))
    if int(status["SigCgt"], 16) >> tracee.stop.pending_signal - 1 & 1:
        return None
    switches, now = int(status["voluntary_ctxt_switches"]), time.monotonic()
    if last and switches - last.switches <= _SWITCHES_IN_ONE_WAIT:
        deadline = last.deadline
    else:
        deadline = now + _time_out(Process(int(status["Tgid"])), registers)
    if now > deadline:
        registers.rax = _TIME_OUTS[CALL_NAMES[registers.orig_rax]][1] % 2**64
        tracee.set_registers(registers)
        return None
    restart_call(tracee)
    return Restart(switches, deadline)


def _interrupted(tracee: Tracee) -> Registers | None:
    if not tracee.stop or tracee.stop.is_job_control:
        return None
    registers = tracee.registers()
    has_failed = registers.rax == _INTERRUPTED
    return (
        registers if has_failed and CALL_NAMES.get(registers.orig_rax) in _NOT_RESTARTED else None
    )


def _time_out(process: Process, registers: Registers) -> float:
    name = CALL_NAMES[registers.orig_rax]
    value: int = getattr(registers, _TIME_OUTS[name][0]) if name in _TIME_OUTS else 0
    if name in _IN_MILLISECONDS:
        return math.inf if value >> 31 & 1 else value % 2**32 / 1000
    with contextlib.suppress(OSError):
        if value:
            seconds, nanoseconds = struct.unpack("qq", process.read(value, 16))
            return float(seconds + nanoseconds / 1e9)
    return math.inf

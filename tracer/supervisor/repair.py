"""The one rule for stopped threads: a system call ends as it would have with no ptrace.

A thread is woken early by a pause, and under ptrace by every signal that it ignores. Its call is
then made again, for the data and the time that it had left.
"""

import contextlib
import errno
import math
import signal
import struct
import time
from dataclasses import dataclass
from pathlib import Path

from tracer.supervisor.blocking_calls import Call, add_progress, remainder, result_at_time_out
from tracer.supervisor.signals import Signals
from tracer.supervisor.wakeups import TimeOut, Wakeups
from tracer.target.address_space import AddressSpace
from tracer.target.call_numbers import CALL_NAMES, SYSTEM_CALLS
from tracer.target.mappings import parse_mappings
from tracer.target.process import read_text
from tracer.target.ptrace import Tracee
from tracer.target.x86_64 import CALL_ARGUMENTS, NO_CALL, SYSCALL_BYTES, Registers

# What the kernel turns into another try of the same call, and into restart_syscall.
RESTARTED, RESTARTED_BY_BLOCK = (-512, -513, -514), -516
_RESTARTED_UNLESS_HANDLED = -514
_INTERRUPTED = (-errno.EINTR, *RESTARTED)
# These come from the call itself, which has then ended for a reason of its own.
_RAISED_BY_CALLS = (signal.SIGPIPE, signal.SIGXFSZ)
# The stop itself is one. A thread may also wait for a lock on its way there.
_MAX_SLEEPS_SINCE_WAKING = 3
_USER_CODE_64 = 0x33
# The kernel leaves these the time that was left before the stop: in which argument, and what unit.
_TIME_LEFT_AT = {"select": (4, 10**6), "pselect6": (4, 10**9), "ppoll": (2, 10**9)}


def result_in(registers: Registers) -> int:
    return int(registers.rax - (registers.rax >> 63 << 64))


def begin_repair(
    tracee: Tracee, time_out: TimeOut | None, wakeups: Wakeups
) -> "Repair | Shortening | None":
    """For each stop that is no system call's. Returns what is left to do, if anything."""
    assert tracee.stop
    registers, number = tracee.registers(), tracee.stop.pending_signal
    name, result = CALL_NAMES.get(registers.orig_rax), result_in(registers)
    # Whatever close reports, the descriptor is gone.
    if not name or name == "close" or registers.cs != _USER_CODE_64:
        return None
    if result <= 0 and result not in _INTERRUPTED:
        return None
    call = Call(tracee.tid, name, tuple(getattr(registers, each) for each in CALL_ARGUMENTS))
    rest, at_time_out = None, None
    with contextlib.suppress(OSError):
        if result > 0 or time_out:
            call = wakeups.with_file_options(call)
        rest = remainder(call, result) if result > 0 else call
        if time_out:
            has_time_left = name in _TIME_LEFT_AT and result == _RESTARTED_UNLESS_HANDLED
            at_time_out = 0 if has_time_left else result_at_time_out(call)
    if not rest or (result > 0 and number in _RAISED_BY_CALLS):
        return None
    signals = Signals(tracee)
    if number and not signals.ignores(number):
        return None

    deadline, sleeps = math.inf, int(signals.status["voluntary_ctxt_switches"])
    if (
        time_out
        and at_time_out is not None
        and sleeps - time_out.sleeps <= _MAX_SLEEPS_SINCE_WAKING
    ):
        deadline = time_out.deadline
    if result <= 0 and (deadline == math.inf or _can_shorten(call, registers)):
        if result == -errno.EINTR:
            registers.rax = _RESTARTED_UNLESS_HANDLED % 2**64
            tracee.set_registers(registers)
        return Shortening(tracee, call, deadline) if deadline < math.inf else None
    repair = Repair(tracee, registers, call, deadline, at_time_out or 0)
    return repair if repair.go_on(rest) else None


@dataclass(frozen=True)
class Shortening:
    """The kernel will restart the call. Its time-out is set as the thread runs on."""

    tracee: Tracee
    call: Call
    deadline: float

    def apply(self) -> None:
        left = max(0, self.deadline - time.monotonic())
        if self.call.name in _TIME_LEFT_AT:
            position, unit = _TIME_LEFT_AT[self.call.name]
            span = struct.pack("qq", *divmod(math.ceil(left * unit), unit))
            with contextlib.suppress(OSError):
                space = AddressSpace(Path(f"/proc/{self.call.tid}"))
                space.write(self.call.arguments[position], span)
        else:
            registers = self.tracee.registers()
            registers.r10 = math.ceil(left * 1000)
            self.tracee.set_registers(registers)


class Repair:
    """A call that is made again under ptrace. The thread runs no code of its own meanwhile."""

    def __init__(
        self, tracee: Tracee, registers: Registers, call: Call, deadline: float, at_time_out: int
    ) -> None:
        self._tracee = tracee
        # As the program will find them, but for the result.
        self.registers = registers
        self._call = self._next = call
        self._done = max(0, result_in(registers))
        self._at_time_out = at_time_out
        self._is_in_call = False
        # The supervisor interrupts the thread then.
        self.deadline = deadline
        # A send raises SIGPIPE only if it has sent nothing, which the original call had.
        self.has_stray_sigpipe = False

    def on_stop(self, time_out: TimeOut | None, was_interrupted: bool) -> bool:
        """Returns whether the call is still to be finished."""
        stop = self._tracee.stop
        assert stop
        if stop.is_system_call:
            self._is_in_call = not self._is_in_call
            return self._is_in_call or self._on_result(time_out, was_interrupted)
        number = stop.pending_signal
        if stop.is_job_control or (number and not Signals(self._tracee).ignores(number)):
            return self._finish(result_in(self.registers))
        return self.go_on(self._next)

    def go_on(self, call: Call) -> bool:
        if time.monotonic() >= self.deadline:
            return self._finish(self._at_time_out)
        self._next, again = call, Registers.from_buffer_copy(self.registers)
        for name, value in zip(CALL_ARGUMENTS, call.arguments, strict=True):
            setattr(again, name, value)
        again.rax, again.orig_rax = SYSTEM_CALLS[call.name], NO_CALL
        again.rip -= SYSCALL_BYTES
        self._tracee.set_registers(again)
        return True

    def _on_result(self, time_out: TimeOut | None, was_interrupted: bool) -> bool:
        result = result_in(self._tracee.registers())
        if result in _INTERRUPTED:
            if time_out and self.deadline == math.inf:
                self.deadline = time_out.deadline
            return self.go_on(self._next)
        if result <= 0:
            with contextlib.suppress(OSError):
                is_broken = bool(self._done) and result == -errno.EPIPE
                self.has_stray_sigpipe = is_broken and self._call.is_on_socket
            return self._finish(result)
        self._done = add_progress(self._call, self._next, self._done, result)
        with contextlib.suppress(OSError):
            is_disturbed = was_interrupted or Signals(self._tracee).any_pending
            if self._call.renews_time_out:
                self.deadline = time_out.deadline if time_out else math.inf
            # If it ended early for a reason of its own, the next try ends at once. But it would
            # wait for a time-out again, and a peek would never end.
            must_judge = self._call.peeks_again or (
                self._call.is_timed and self.deadline == math.inf
            )
            if must_judge and not is_disturbed and remainder(self._next, result):
                return self._finish(result, is_sure=False)
            if rest := remainder(self._call, self._done):
                return self.go_on(rest)
        return self._finish(result)

    def _finish(self, result: int, *, is_sure: bool = True) -> bool:
        """What has been moved counts for more than an error that came after it."""
        ended = Registers.from_buffer_copy(self.registers)
        ended.rax = (self._done or result) % 2**64
        # A later stop must not take this result for another interruption, unless it may be one.
        if is_sure and (result not in RESTARTED or self._done):
            ended.orig_rax = NO_CALL
        self._tracee.set_registers(ended)
        return False


def _can_shorten(call: Call, registers: Registers) -> bool:
    """Only a function of its own, as in the C library, is sure not to use the register again."""
    if call.name in _TIME_LEFT_AT:
        return True
    return call.name in ("epoll_wait", "epoll_pwait") and any(
        each.start <= registers.rip < each.end and each.name.startswith(("libc.", "libc-"))
        for each in parse_mappings(read_text(Path(f"/proc/{call.tid}/maps")))
    )

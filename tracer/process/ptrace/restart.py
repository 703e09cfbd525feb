"""The one rule for stopped threads: a system call ends as it would have with no ptrace.

A thread is woken early by a pause, and under ptrace by every signal that it ignores. Its call is
then made again, for the data and the time that it had left.
"""

import contextlib
import errno
import math
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from tracer.arch.cpu import CALL_NAMES, SYSTEM_CALLS, Registers
from tracer.kernel.uapi import Timespec
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.mappings import parse_mappings
from tracer.process.proc.process import read_text
from tracer.process.ptrace.blocking_calls import Call, add_progress, remainder, result_at_time_out
from tracer.process.ptrace.signals import Signals
from tracer.process.ptrace.tracee import Tracee
from tracer.process.ptrace.wakeups import AnyWakeups, TimeOut

# What the kernel turns into another try of the same call, and into restart_syscall.
_RESTARTED, _RESTARTED_BY_BLOCK = (-512, -513, -514), -516
_RESTARTED_UNLESS_HANDLED = -514
_INTERRUPTED = (-errno.EINTR, *_RESTARTED)
# These come from the call itself, which has then ended for a reason of its own.
_RAISED_BY_CALLS = (signal.SIGPIPE, signal.SIGXFSZ)
# The stop itself is one. A thread may also wait for a lock on its way there.
_MAX_SLEEPS_SINCE_WAKING = 3
# The kernel leaves these the time that was left before the stop: in which argument, and what unit.
_TIME_LEFT_AT = {"select": (4, 10**6), "pselect6": (4, 10**9), "ppoll": (2, 10**9)}
_EPOLL_TIME_OUT_AT = 3


def as_resumed(registers: Registers) -> Registers:
    """Returns the registers as the kernel would set them, if the thread left its stop now."""
    resumed = registers.copy()
    if registers.is_in_call and registers.result in _RESTARTED:
        resumed.repeat_call(registers.call_number)
    elif registers.is_in_call and registers.result == _RESTARTED_BY_BLOCK:
        resumed.repeat_call(SYSTEM_CALLS["restart_syscall"])
    return resumed


def begin_restart(
    tracee: Tracee, time_out: TimeOut | None, wakeups: AnyWakeups
) -> CallRestart | TimeOutChange | None:
    """Arranges for an interrupted call to go on, at a stop that is no system call's.

    Returns what is left to do, if anything.
    """
    assert tracee.stop
    registers, number = tracee.registers(), tracee.stop.pending_signal
    name, result = CALL_NAMES.get(registers.call_number), registers.result
    # Whatever close reports, the descriptor is gone.
    if not name or name == "close" or not registers.is_64_bit:
        return None
    if result <= 0 and result not in _INTERRUPTED:
        return None
    call = Call(tracee.tid, name, registers.arguments)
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
            registers.result = _RESTARTED_UNLESS_HANDLED
            tracee.set_registers(registers)
        return TimeOutChange(tracee, call, deadline) if deadline < math.inf else None
    restart = CallRestart(tracee, registers, call, deadline, at_time_out or 0)
    return restart if restart.go_on(rest) else None


@dataclass(frozen=True)
class TimeOutChange:
    """The kernel will restart the call. Its time-out is set as the thread runs on."""

    tracee: Tracee
    call: Call
    deadline: float

    def apply(self) -> None:
        left = max(0, self.deadline - time.monotonic())
        if self.call.name in _TIME_LEFT_AT:
            position, unit = _TIME_LEFT_AT[self.call.name]
            span = bytes(Timespec(*divmod(math.ceil(left * unit), unit)))
            with contextlib.suppress(OSError):
                space = AddressSpace(Path(f"/proc/{self.call.tid}"))
                space.write(self.call.arguments[position], span)
        else:
            registers = self.tracee.registers()
            registers.set_argument(_EPOLL_TIME_OUT_AT, math.ceil(left * 1000))
            self.tracee.set_registers(registers)


class CallRestart:
    """A call that is made again under ptrace. The thread runs no code of its own meanwhile."""

    def __init__(
        self, tracee: Tracee, registers: Registers, call: Call, deadline: float, at_time_out: int
    ) -> None:
        self._tracee = tracee
        # As the program will find them, but for the result.
        self.registers = registers
        self._call = self._next = call
        self._done = max(0, registers.result)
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
            return self._finish(self.registers.result)
        return self.go_on(self._next)

    def go_on(self, call: Call) -> bool:
        if time.monotonic() >= self.deadline:
            return self._finish(self._at_time_out)
        self._next, again = call, self.registers.copy()
        for position, value in enumerate(call.arguments):
            again.set_argument(position, value)
        again.repeat_call(SYSTEM_CALLS[call.name])
        self._tracee.set_registers(again)
        return True

    def _on_result(self, time_out: TimeOut | None, was_interrupted: bool) -> bool:
        result = self._tracee.registers().result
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
        ended = self.registers.copy()
        ended.result = self._done or result
        # A later stop must not take this result for another interruption, unless it may be one.
        if is_sure and (result not in _RESTARTED or self._done):
            ended.leave_call()
        self._tracee.set_registers(ended)
        return False


def _can_shorten(call: Call, registers: Registers) -> bool:
    """Whether the time-out's register may be changed.

    Only a function of its own, as in the C library, is sure not to use the register again.
    """
    if call.name in _TIME_LEFT_AT:
        return True
    return call.name in ("epoll_wait", "epoll_pwait") and any(
        each.start <= registers.pc < each.end and each.name.startswith(("libc.", "libc-"))
        for each in parse_mappings(read_text(Path(f"/proc/{call.tid}/maps")))
    )

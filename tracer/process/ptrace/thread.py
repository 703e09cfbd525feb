"""One thread under ptrace."""

import math
import signal
import time
from dataclasses import dataclass

from tracer.arch.cpu import Registers
from tracer.process.ptrace.loading import LoaderProgress
from tracer.process.ptrace.restart import CallRestart, TimeOutChange, begin_restart
from tracer.process.ptrace.signals import Signals
from tracer.process.ptrace.tracee import Event, Request, Stop, Tracee
from tracer.process.ptrace.wakeups import AnyWakeups

# A thread that has a signal pending stops for it within this time.
_SOON_SECONDS = 0.1


@dataclass(frozen=True)
class HeldThread:
    """A stopped thread's registers, as the supervisor sends them to memtrace."""

    tid: int
    registers: Registers
    # Compilers move pointers through vector registers, but keep none there across a call.
    vectors: bytes


class Thread:
    """The supervisor's state for one thread: why it is stopped, and which call it has to finish."""

    def __init__(self, tracee: Tracee, pid: int) -> None:
        self.tracee = tracee
        self.pid = pid
        self.restart: CallRestart | None = None
        self.loading: LoaderProgress | None = None
        self._time_out_change: TimeOutChange | None = None
        self._is_interrupted = self._is_job_stopped = False
        self._undisturbed_until = self._drops_sigpipe_until = 0.0
        # A main thread stays as a zombie then, until all the others have ended.
        self.has_passed_exit = False

    @property
    def deadline(self) -> float:
        """When it must be interrupted, because its call has timed out."""
        is_asleep = not (self.tracee.stop or self._is_interrupted)
        return self.restart.deadline if self.restart and is_asleep else math.inf

    @property
    def is_at_exit(self) -> bool:
        return bool(self.tracee.stop and self.tracee.stop.event == Event.EXIT)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self.tracee.interrupt()

    def on_stop(self, wakeups: AnyWakeups) -> None:
        time_out = wakeups.on_stop(self.tracee.tid)
        stop, now = self.tracee.stop, time.monotonic()
        assert stop
        was_interrupted, self._is_interrupted = self._is_interrupted, False
        self.has_passed_exit = False
        # Job control ends calls early with no ptrace too.
        if self._is_job_stopped and not stop.is_job_control:
            self._undisturbed_until = now + _SOON_SECONDS
        self._is_job_stopped = stop.is_job_control
        if (now < self._drops_sigpipe_until and stop.pending_signal == signal.SIGPIPE) or (
            stop.pending_signal == signal.SIGSTOP and Signals(self.tracee).ignores(signal.SIGSTOP)
        ):
            self.tracee.stop = Stop(Event.STOP, signal.SIGTRAP)
        self._drops_sigpipe_until = 0

        if stop.event not in (Event.NONE, Event.STOP):
            self.restart = None
        elif self.restart:
            if not self.restart.on_stop(time_out, was_interrupted):
                self._drops_sigpipe_until = now + _SOON_SECONDS * self.restart.has_stray_sigpipe
                self.restart = None
        elif not (stop.is_job_control or stop.is_system_call or now < self._undisturbed_until):
            if isinstance(found := begin_restart(self.tracee, time_out, wakeups), TimeOutChange):
                self._time_out_change = found
            else:
                self.restart = found

    def resume(self, *, detach: bool = False) -> None:
        time_out_change, self._time_out_change = self._time_out_change, None
        if time_out_change and not self.is_at_exit:
            time_out_change.apply()
        self.has_passed_exit = self.is_at_exit
        if detach:
            self.tracee.detach()
        else:
            self.tracee.resume(Request.SYSCALL if self.restart or self.loading else Request.CONT)

    @property
    def needs_supervisor(self) -> bool:
        return bool(self.restart) or time.monotonic() < self._drops_sigpipe_until

    def snapshot(self) -> HeldThread:
        registers = self.restart.registers if self.restart else self.tracee.registers()
        vectors = b"" if registers.is_in_call else self.tracee.vector_registers()
        return HeldThread(self.tracee.tid, registers, vectors)

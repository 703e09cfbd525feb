"""One thread under ptrace."""

import math
import signal
import time
from dataclasses import dataclass

from tracer.supervisor.loading import Loading
from tracer.supervisor.repair import Repair, Shortening, begin_repair
from tracer.supervisor.signals import Signals
from tracer.supervisor.wakeups import Wakeups
from tracer.target.ptrace import Event, Request, Stop, Tracee
from tracer.target.x86_64 import NO_CALL, Registers

# A thread that has a signal pending stops for it within this time.
_SOON_SECONDS = 0.1


@dataclass(frozen=True)
class HeldThread:
    tid: int
    registers: Registers
    # Compilers move pointers through vector registers, but keep none there across a call.
    vectors: bytes


class Thread:
    def __init__(self, tracee: Tracee, pid: int) -> None:
        self.tracee = tracee
        self.pid = pid
        self.repair: Repair | None = None
        self.loading: Loading | None = None
        self._shortening: Shortening | None = None
        self._is_interrupted = self._is_job_stopped = False
        self._undisturbed_until = self._drops_sigpipe_until = 0.0
        # A main thread stays as a zombie then, until all the others have ended.
        self.has_passed_exit = False

    @property
    def deadline(self) -> float:
        """When it must be interrupted, because its call has timed out."""
        is_asleep = not (self.tracee.stop or self._is_interrupted)
        return self.repair.deadline if self.repair and is_asleep else math.inf

    @property
    def is_at_exit(self) -> bool:
        return bool(self.tracee.stop and self.tracee.stop.event == Event.EXIT)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self.tracee.interrupt()

    def on_stop(self, wakeups: Wakeups) -> None:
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
            self.repair = None
        elif self.repair:
            if not self.repair.on_stop(time_out, was_interrupted):
                self._drops_sigpipe_until = now + _SOON_SECONDS * self.repair.has_stray_sigpipe
                self.repair = None
        elif not (stop.is_job_control or stop.is_system_call or now < self._undisturbed_until):
            if isinstance(found := begin_repair(self.tracee, time_out, wakeups), Shortening):
                self._shortening = found
            else:
                self.repair = found

    def resume(self, *, detach: bool = False) -> None:
        shortening, self._shortening = self._shortening, None
        if shortening and not self.is_at_exit:
            shortening.apply()
        self.has_passed_exit = self.is_at_exit
        if detach:
            self.tracee.detach()
        else:
            self.tracee.resume(Request.SYSCALL if self.repair or self.loading else Request.CONT)

    @property
    def needs_supervisor(self) -> bool:
        return bool(self.repair) or time.monotonic() < self._drops_sigpipe_until

    def snapshot(self) -> HeldThread:
        registers = self.repair.registers if self.repair else self.tracee.registers()
        vectors = self.tracee.vector_registers() if registers.orig_rax == NO_CALL else b""
        return HeldThread(self.tracee.tid, registers, vectors)

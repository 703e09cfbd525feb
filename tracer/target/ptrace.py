"""Holding a thread with ptrace. The kernel lets it go if memtrace dies."""

import ctypes
import enum
import os
import signal
from dataclasses import dataclass

from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.libc import system_call
from tracer.target.x86_64 import Registers

_ALL_CHILDREN = 0x40000000


class Request(enum.IntEnum):
    CONT = 7
    SINGLESTEP = 9
    GETREGS = 12
    SETREGS = 13
    DETACH = 17
    SETOPTIONS = 0x4200
    GETEVENTMSG = 0x4201
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class Event(enum.IntEnum):
    NONE = 0
    FORK = 1
    VFORK = 2
    EXEC = 4
    EXIT = 6
    STOP = 128

    @property
    def option(self) -> int:
        return 1 << self


KILL_IF_TRACER_DIES = 1 << 20


@dataclass(frozen=True)
class Stop:
    event: Event
    signal: int

    @property
    def is_job_control(self) -> bool:
        return self.event == Event.STOP and self.signal != signal.SIGTRAP

    @property
    def pending_signal(self) -> int:
        """The signal that the thread was about to receive, which must be handed back."""
        return self.signal if self.event == Event.NONE else 0


class Tracee:
    """Only the memtrace thread that made this object may use it."""

    def __init__(self, tid: int, options: int = 0) -> None:
        self.tid = tid
        self.exit_code: int | None = None
        self.request(Request.SEIZE, options)

    def request(self, request: Request, data: int = 0, address: int = 0) -> None:
        system_call(SYSTEM_CALLS["ptrace"], request, self.tid, address, data)

    def wait(self, *, block: bool = True) -> Stop | None:
        """Returns None if there is no news. Raises ProcessLookupError once the thread is gone."""
        try:
            tid, status = os.waitpid(self.tid, _ALL_CHILDREN | (0 if block else os.WNOHANG))
        except ChildProcessError:
            raise ProcessLookupError(self.tid) from None
        if not tid:
            return None
        if not os.WIFSTOPPED(status):
            self.exit_code = os.waitstatus_to_exitcode(status)
            raise ProcessLookupError(self.tid)
        return Stop(Event(status >> 16), os.WSTOPSIG(status))

    def next_stop(self) -> Stop:
        stop = self.wait()
        assert stop
        return stop

    def resume(self, stop: Stop) -> None:
        """Lets the thread do what it would have done untraced, which may be to stay stopped."""
        self.request(Request.LISTEN if stop.is_job_control else Request.CONT, stop.pending_signal)

    def detach(self, stop: Stop) -> None:
        self.request(Request.DETACH, stop.pending_signal)

    def registers(self) -> Registers:
        registers = Registers()
        self.request(Request.GETREGS, ctypes.addressof(registers))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self.request(Request.SETREGS, ctypes.addressof(registers))

"""Holding a thread with ptrace. If memtrace dies, the kernel lets the thread go on unharmed."""

import contextlib
import ctypes
import enum
import errno
import os
import signal
from dataclasses import dataclass
from typing import Any

from tracer.arch.cpu import (
    GET_REGISTERS,
    SET_REGISTERS,
    SYSTEM_CALLS,
    VECTOR_REGISTER_SETS,
    Registers,
)
from tracer.kernel.uapi import SIGNAL_INFO_BYTES, SignalInfo
from tracer.libc import system_call

_ALL_CHILDREN = 0x40000000
_SYSTEM_CALL_TRAP = signal.SIGTRAP | 0x80
_MARK_SYSTEM_CALLS = 1
_MAX_VECTOR_BYTES = 16384
KILL_IF_TRACER_DIES = 1 << 20


class Request(enum.IntEnum):
    """The requests of ptrace(2) that memtrace makes."""

    CONT = 7
    GETREGS = GET_REGISTERS
    SETREGS = SET_REGISTERS
    DETACH = 17
    SYSCALL = 24
    GETEVENTMSG = 0x4201
    GETSIGINFO = 0x4202
    GETREGSET = 0x4204
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class Event(enum.IntEnum):
    """The PTRACE_EVENT numbers of a stop."""

    NONE = 0
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    EXIT = 6
    STOP = 128

    @property
    def option(self) -> int:
        return 1 << self


@dataclass(frozen=True)
class Stop:
    """A ptrace stop, decoded from the status that waitpid gave."""

    event: Event
    signal: int

    @property
    def is_job_control(self) -> bool:
        return self.event == Event.STOP and self.signal != signal.SIGTRAP

    @property
    def is_system_call(self) -> bool:
        return self.signal == _SYSTEM_CALL_TRAP

    @property
    def pending_signal(self) -> int:
        """The signal that the thread was about to receive, which must be handed back."""
        return self.signal if self.event == Event.NONE and not self.is_system_call else 0


def next_with_news() -> int | None:
    """The id of any traced thread or child that has stopped or ended."""
    try:
        news = _peek(os.P_ALL, 0, os.WNOHANG)
    except ChildProcessError:
        return None
    return news.si_pid if news else None


def _peek(kind: int, tid: int, flags: int) -> os.waitid_result | None:
    # A stop that has been collected forgets its signal, which would be lost if memtrace died.
    return os.waitid(kind, tid, os.WEXITED | os.WNOWAIT | _ALL_CHILDREN | flags)


class Tracee:
    """Every method raises ProcessLookupError once the thread is gone."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        # Where it is held, if it is.
        self.stop: Stop | None = None

    @classmethod
    def seize(cls, tid: int, options: int = 0) -> Tracee:
        """Does not stop it."""
        tracee = cls(tid)
        tracee.request(Request.SEIZE, options | _MARK_SYSTEM_CALLS)
        return tracee

    def request(self, request: Request, data: int = 0, address: int = 0) -> None:
        system_call(SYSTEM_CALLS["ptrace"], request, self.tid, address, data)

    def interrupt(self) -> None:
        """Has it stop soon, or again at once if it is stopped now."""
        self.request(Request.INTERRUPT)

    def wait(self, *, block: bool = True) -> Stop | None:
        try:
            news = _peek(os.P_PID, self.tid, 0 if block else os.WNOHANG)
        except ChildProcessError:
            raise ProcessLookupError(self.tid) from None
        if news and news.si_code != os.CLD_TRAPPED:
            os.waitpid(self.tid, _ALL_CHILDREN)
            raise ProcessLookupError(self.tid)
        if news:
            self.stop = Stop(Event(news.si_status >> 8), news.si_status & 0xFF)
        return self.stop

    def next_stop(self) -> Stop:
        stop = self.wait()
        assert stop
        return stop

    def resume(self, request: Request = Request.CONT) -> None:
        """Lets the thread do what it would have done untraced, which may be to stay stopped."""
        stop, self.stop = self.stop, None
        assert stop
        self.request(Request.LISTEN if stop.is_job_control else request, stop.pending_signal)

    def detach(self) -> None:
        stop, self.stop = self.stop, None
        assert stop
        self.request(Request.DETACH, stop.pending_signal)

    def collect(self) -> None:
        """Keeps `next_with_news` from naming this stop again. It must have no signal pending."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.tid, os.WSTOPPED | os.WNOHANG | _ALL_CHILDREN)

    def event_message(self) -> int:
        message = ctypes.c_uint64()
        self.request(Request.GETEVENTMSG, ctypes.addressof(message))
        return message.value

    def signal_origin(self) -> Any:
        """Returns the siginfo_t of the signal that it is about to receive."""
        origin = ctypes.create_string_buffer(SIGNAL_INFO_BYTES)
        self.request(Request.GETSIGINFO, ctypes.addressof(origin))
        return SignalInfo.from_buffer_copy(origin)

    def registers(self) -> Registers:
        registers = Registers()
        self.request(Request.GETREGS, ctypes.addressof(registers))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self.request(Request.SETREGS, ctypes.addressof(registers))

    def vector_registers(self) -> bytes:
        area = ctypes.create_string_buffer(_MAX_VECTOR_BYTES)
        span = (ctypes.c_uint64 * 2)(ctypes.addressof(area), len(area))
        widest, basic = VECTOR_REGISTER_SETS
        try:
            self.request(Request.GETREGSET, ctypes.addressof(span), widest)
        except OSError as error:
            # Some virtual machines offer a CPU that has only the basic set.
            if error.errno != errno.ENODEV:
                raise
            self.request(Request.GETREGSET, ctypes.addressof(span), basic)
        return area.raw[: span[1]]

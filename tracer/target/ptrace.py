"""Holding a thread with ptrace. If memtrace dies, the kernel lets the thread go on unharmed."""

import contextlib
import ctypes
import enum
import errno
import os
import signal
from dataclasses import dataclass

from tracer.libc import system_call
from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.x86_64 import Registers

_ALL_CHILDREN = 0x40000000
_SYSTEM_CALL_TRAP = signal.SIGTRAP | 0x80
_MARK_SYSTEM_CALLS = 1
_NT_PRFPREG, _NT_X86_XSTATE, _MAX_XSTATE_BYTES = 2, 0x202, 16384
KILL_IF_TRACER_DIES = 1 << 20


class Request(enum.IntEnum):
    CONT = 7
    GETREGS = 12
    SETREGS = 13
    DETACH = 17
    SYSCALL = 24
    GETEVENTMSG = 0x4201
    GETSIGINFO = 0x4202
    GETREGSET = 0x4204
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class Event(enum.IntEnum):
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


class SignalOrigin(ctypes.Structure):
    """A siginfo_t."""

    _fields_ = (
        ("before", ctypes.c_int * 2),
        ("code", ctypes.c_int),
        ("padding", ctypes.c_int),
        ("pid", ctypes.c_int),
        ("rest", ctypes.c_int * 27),
    )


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
    def seize(cls, tid: int, options: int = 0) -> "Tracee":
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

    def signal_origin(self) -> SignalOrigin:
        origin = SignalOrigin()
        self.request(Request.GETSIGINFO, ctypes.addressof(origin))
        return origin

    def registers(self) -> Registers:
        registers = Registers()
        self.request(Request.GETREGS, ctypes.addressof(registers))
        return registers

    def set_registers(self, registers: Registers) -> None:
        self.request(Request.SETREGS, ctypes.addressof(registers))

    def vector_registers(self) -> bytes:
        area = ctypes.create_string_buffer(_MAX_XSTATE_BYTES)
        span = (ctypes.c_uint64 * 2)(ctypes.addressof(area), len(area))
        try:
            self.request(Request.GETREGSET, ctypes.addressof(span), _NT_X86_XSTATE)
        except OSError as error:
            # A CPU with no XSAVE, as some virtual machines offer, has the SSE registers alone.
            if error.errno != errno.ENODEV:
                raise
            self.request(Request.GETREGSET, ctypes.addressof(span), _NT_PRFPREG)
        return area.raw[: span[1]]

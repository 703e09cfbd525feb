"""The system calls that a stop ends early, and what each of them has left to do.

The kernel restarts most calls after a stop. Those that signal(7) lists fail with EINTR, or return
when they have moved only a part of their data, although no handler has run.
"""

import contextlib
import ctypes
import errno
import itertools
import math
import os
import re
import socket
import stat
import termios
from ctypes import c_uint16, c_uint32
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracer.kernel.uapi import BatchedMessage, IoVector, MessageHeader
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Stat, read_status, read_text
from tracer.process.proc.threads import current_wait

_EMPTY_AT_TIME_OUT = ("epoll_wait", "epoll_pwait", "epoll_pwait2", "io_getevents", "io_pgetevents")
# Which argument points to the time-out.
_TIME_OUT_AT = {
    "epoll_pwait2": 3,
    "io_getevents": 4,
    "io_pgetevents": 4,
    "rt_sigtimedwait": 2,
    "semtimedop": 3,
}
_READS = ("read", "readv", "preadv2")
_WRITES = ("write", "writev", "pwritev2")
# Which argument has the flags.
_SOCKET_CALLS = {
    "sendto": 3,
    "sendmsg": 2,
    "sendmmsg": 3,
    "recvfrom": 3,
    "recvmsg": 2,
    "recvmmsg": 3,
}
_STREAM_PROTOCOLS = (b"TCP", b"MPTCP", b"UNIX-STREAM")
# /dev/zero and /dev/urandom give all that is asked for.
_MEMORY_DEVICES = 1
_MSG_WAITFORONE, _IORING_ENTER_GETEVENTS, _RWF_NOWAIT = 0x10000, 1, 8
_IO_EVENT_BYTES, _IOV_MAX = 32, 1024
_MMSGHDR_BYTES, _MESSAGE_LENGTH_AT = ctypes.sizeof(BatchedMessage), BatchedMessage.msg_len.offset
_MAX_TRANSFER_BYTES = 0x7FFFF000


@dataclass(frozen=True)
class Call:
    """A system call that one thread was making when it was stopped."""

    tid: int
    name: str
    arguments: tuple[int, ...]
    # For a read: how many bytes it waits for, by SO_RCVLOWAT or a terminal's VMIN.
    least: int = 0
    # With SO_PEEK_OFF, each peek goes on where the last one ended.
    has_peek_offset: bool = False
    # Whether its socket has a time-out.
    is_timed: bool = False

    def with_arguments(self, name: str, *first: int) -> Call:
        rest = self.arguments[len(first) :] if name == self.name else (0,) * (6 - len(first))
        return replace(self, name=name, arguments=(*first, *rest))

    def read(self, address: int, kind: Any) -> Any:
        """Returns the ctypes value that the thread has at an address."""
        size = ctypes.sizeof(kind)
        with Path(f"/proc/{self.tid}/mem").open("rb", buffering=0) as memory:
            content = os.pread(memory.fileno(), size, address % 2**63)
        return kind.from_buffer_copy(content.ljust(size, b"\0"))

    @property
    def file(self) -> Path:
        return Path(f"/proc/{self.tid}/fd/{self.arguments[0] % 2**32}")

    @property
    def is_on_socket(self) -> bool:
        with contextlib.suppress(OSError):
            return str(self.file.readlink()).startswith("socket:")
        return False

    @property
    def is_on_terminal(self) -> bool:
        return str(self.file.readlink()).startswith(("/dev/tty", "/dev/pts/"))

    @property
    def reads(self) -> bool:
        return self.name in ("read", "readv", "recvfrom", "recvmsg")

    @property
    def peeks_again(self) -> bool:
        """Whether another try would give the same bytes."""
        return self.reads and bool(self.flags & socket.MSG_PEEK) and not self.has_peek_offset

    @property
    def renews_time_out(self) -> bool:
        """A local socket has its whole time-out for each buffer that it sends."""
        sends = self.name in _WRITES or self.name.startswith("send")
        return sends and self.is_on_socket and self._protocol.startswith(b"UNIX")

    @property
    def flags(self) -> int:
        return self.arguments[_SOCKET_CALLS[self.name]] % 2**32 if self.name in _SOCKET_CALLS else 0

    @property
    def _protocol(self) -> bytes:
        return os.getxattr(self.file, "system.sockprotoname")

    @property
    def is_on_stream(self) -> bool:
        return self._protocol.startswith(_STREAM_PROTOCOLS)

    @property
    def may_block(self) -> bool:
        info = read_text(self.file.parents[1] / "fdinfo" / self.file.name)
        return not int(re.findall(r"flags:\s*(\d+)", info)[0], 8) & os.O_NONBLOCK


def is_mid_transfer(tid: int) -> bool:
    """Whether it sleeps with a part of its data moved, perhaps. It is best left asleep then."""
    with contextlib.suppress(OSError):
        wait = current_wait(tid)
        if wait and Stat.read(Path(f"/proc/{tid}/task/{tid}")).state == "S":
            return wait.name in ("splice", "vmsplice", "close") or (
                wait.name != "io_uring_enter"
                and remainder(Call(tid, wait.name, wait.arguments), 1) is not None
            )
    return False


def longest_time_out(call: Call) -> float:
    """Returns how long a time-out may be that a stop would start anew, as far as /proc tells."""
    if call.name in ("epoll_wait", "epoll_pwait"):
        return max(0, ctypes.c_int32(call.arguments[3]).value) / 1000
    if call.name in _TIME_OUT_AT:
        return math.inf if call.arguments[_TIME_OUT_AT[call.name]] else 0
    if call.name in _READS and call.is_on_terminal:
        terminal = os.open(call.file, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        with open(terminal, "rb", 0) as file, contextlib.suppress(termios.error):  # noqa: PTH123
            if termios.tcgetattr(file)[3] & termios.ICANON:
                return 0
    return 0 if result_at_time_out(call) is None else math.inf


def result_at_time_out(call: Call) -> int | None:
    """Returns a call's result at its time-out, or None if that needs no care or is unknown."""
    if call.name in _EMPTY_AT_TIME_OUT:
        return 0
    if call.name == "io_uring_enter":
        return -errno.ETIME
    if call.name == "connect":
        is_local = call.read(call.arguments[1], c_uint16).value == socket.AF_UNIX
        return -errno.EAGAIN if is_local else -errno.EINPROGRESS
    if call.name in ("rt_sigtimedwait", "semtimedop", "splice"):
        return -errno.EAGAIN
    if call.name not in (*_READS, *_WRITES, *_SOCKET_CALLS, "accept", "accept4", "sendfile"):
        return None
    if call.is_on_socket:
        return -errno.EAGAIN
    # A terminal with VTIME gives no bytes.
    return 0 if call.is_on_terminal and call.name in _READS else None


def remainder(call: Call, done: int) -> Call | None:
    """The next call to make, for one that returned `done`. None if it may well have ended so."""
    name, (first, second, third, fourth, fifth, sixth) = call.name, call.arguments
    if name == "getrandom":
        return _next_piece(call, name, [(first, second)], done)
    if name in ("io_getevents", "io_pgetevents") and done < second:
        events = fourth + done * _IO_EVENT_BYTES
        return call.with_arguments(name, first, second - done, third - done, events)
    if name == "io_uring_enter" and done == second % 2**32 and fourth & _IORING_ENTER_GETEVENTS:
        return call.with_arguments(name, first, 0) if third % 2**32 else None
    if name in _SOCKET_CALLS:
        return _socket_remainder(call, done)
    if name == "sendfile" and done < min(fourth, _MAX_TRANSFER_BYTES):
        is_whole = call.may_block and not stat.S_ISFIFO(call.file.stat().st_mode)
        return call.with_arguments(name, first, second, third, fourth - done) if is_whole else None
    if name == "splice" and done < min(fifth, _MAX_TRANSFER_BYTES):
        # It waits for room in the socket, but not for more data in the pipe.
        output, flags = call.with_arguments("write", third), sixth | os.SPLICE_F_NONBLOCK
        more = call.with_arguments(name, first, second, third, fourth, fifth - done, flags)
        return more if output.is_on_socket and output.may_block else None
    if name == "copy_file_range" and done < min(fifth, _MAX_TRANSFER_BYTES):
        return call.with_arguments(name, first, second, third, fourth, fifth - done)
    if name in _WRITES and not (name == "pwritev2" and sixth & _RWF_NOWAIT):
        buffers = [(second, third)] if name == "write" else _vector(call, second, third)
        rest = _next_piece(call, "write", buffers, done)
        # No signal but a fatal one ends a write to a file.
        return rest if rest and call.may_block and not call.file.is_file() else None
    if name in ("read", "readv") and done < call.least:
        buffers = [(second, third)] if name == "read" else _vector(call, second, third)
        waits = call.may_block and (call.is_on_terminal or call.is_on_stream)
        return _next_piece(call, "read", _first(buffers, call.least), done) if waits else None
    if name == "read" and done < third and (status := call.file.stat()):
        is_endless = stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == _MEMORY_DEVICES
        if is_endless and call.file.readlink().name in ("zero", "random", "urandom"):
            return _next_piece(call, name, [(second, third)], done)
    return None


def add_progress(call: Call, last: Call, done: int, result: int) -> int:
    """What the call has to return, now that its `last` part has returned `result`."""
    if call.name == "sendmmsg" != last.name:
        with contextlib.suppress(OSError):
            length = call.arguments[1] + (done - 1) * _MMSGHDR_BYTES + _MESSAGE_LENGTH_AT
            total = bytes(c_uint32(call.read(length, c_uint32).value + result))
            AddressSpace(Path(f"/proc/{call.tid}")).write(length, total)
        return done
    return result if call.peeks_again else done + result


def _socket_remainder(call: Call, done: int) -> Call | None:
    name, (descriptor, second, third, *_) = call.name, call.arguments
    flags, receives = call.flags, name.startswith("recv")
    if flags & (socket.MSG_DONTWAIT | _MSG_WAITFORONE) or not call.may_block:
        return None
    if name.endswith("mmsg"):
        last = second + (done - 1) * _MMSGHDR_BYTES
        if not receives and call.is_on_stream:
            sent = call.read(last + _MESSAGE_LENGTH_AT, c_uint32).value
            message = call.with_arguments("sendmsg", descriptor, last, flags)
            if rest := _socket_remainder(message, sent):
                return rest
            if _is_filtered(call):
                return None
        if done >= min(third % 2**32, _IOV_MAX) or flags & socket.MSG_PEEK:
            return None
        return call.with_arguments(name, descriptor, last + _MMSGHDR_BYTES, third - done)
    is_whole = not receives or flags & socket.MSG_WAITALL
    if not (is_whole or done < call.least) or not call.is_on_stream:
        return None
    plain = "recvfrom" if receives else "sendto"
    buffers = [(second, third)] if name == plain else _message_buffers(call, second)
    buffers = buffers if is_whole else _first(buffers, call.least)
    if call.peeks_again:
        return call if done < sum(size for _, size in buffers) else None
    if name != plain and _is_filtered(call):
        return None
    return _next_piece(call, plain, buffers, done, flags & ~socket.MSG_FASTOPEN, 0, 0)


def _is_filtered(call: Call) -> bool:
    """A seccomp filter may allow one call, and kill for another that does the same."""
    return read_status(Path(f"/proc/{call.tid}")).get("Seccomp", "0") != "0"


def _vector(call: Call, address: int, count: int) -> list[tuple[int, int]]:
    vector = call.read(address, IoVector * min(count % 2**32, _IOV_MAX))
    return [(each.iov_base, each.iov_len) for each in vector]


def _message_buffers(call: Call, address: int) -> list[tuple[int, int]]:
    header = call.read(address, MessageHeader)
    return _vector(call, header.msg_iov, header.msg_iovlen)


def _first(buffers: list[tuple[int, int]], total: int) -> list[tuple[int, int]]:
    before = itertools.accumulate((size for _, size in buffers), initial=0)
    return [
        (address, max(0, min(size, total - used)))
        for (address, size), used in zip(buffers, before, strict=False)
    ]


def _next_piece(
    call: Call, name: str, buffers: list[tuple[int, int]], done: int, *last: int
) -> Call | None:
    """A vector goes on one buffer at a time, since a shorter one would have to be written."""
    descriptor, limit = call.arguments[: name != "getrandom"], _MAX_TRANSFER_BYTES - done
    for address, size in buffers:
        if done < size and limit > 0:
            piece = address + done, min(size - done, limit)
            return call.with_arguments(name, *descriptor, *piece, *last)
        done -= size
    return None

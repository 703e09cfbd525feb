"""With no BPF, memtrace can tell only whether a process's queues are empty."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import socket
import stat
import termios
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracer.binary.elf import open_regular
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.kernel.uapi import NetlinkAttribute, NetlinkHeader, UnixAnswer, UnixQueues, UnixRequest
from tracer.memory.scan.held_roots import Descriptors, HeldRoots
from tracer.process.image.mappings import AIO_RING, IO_URING, Mapping
from tracer.process.proc.process import Process, read_status, read_text

# In /proc/net/tcp and its like: the bytes to send, those to read, and the socket's inode.
_SOCKET_ROW = re.compile(r"^ *\d+: \S+ \S+ \w+ (\w+):(\w+) \S+ \S+ +\d+ +\S+ +(\d+)", re.MULTILINE)
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP = 4, 20, 0x301
_SHOW_QUEUES, _QUEUES, _LISTENING = 0x10, 4, 10
# A POSIX message queue is a file of this size, which starts with the bytes that wait in it.
_MESSAGE_QUEUE_BYTES = 80


class QueueSizes(HeldRoots):
    """Doubts each queue that has something in it."""

    def _read_queues(self, descriptors: Descriptors, mappings: Sequence[Mapping]) -> None:
        folder = self._process.live_folder()
        filled_sockets = functools.cache(lambda: _filled_sockets(folder))
        for number, (name, status) in descriptors.items():
            self._checkpoint()
            link, kind = folder / f"fd/{number}", None
            try:
                if name == IO_URING:
                    kind = CaveatKind.UNREAD_IO_URING
                elif stat.S_ISSOCK(status.st_mode):
                    kind = CaveatKind.UNREAD_SOCKET
                    kind = kind if status.st_ino in filled_sockets() else None
                elif stat.S_ISFIFO(status.st_mode):
                    kind = CaveatKind.UNREAD_PIPE
                    kind = kind if _waiting_in_pipe(link) else None
                elif status.st_size == _MESSAGE_QUEUE_BYTES and not status.st_blocks:
                    with os.fdopen(open_regular(str(link)), "rb", 0) as file:
                        if re.match(rb"QSIZE:[1-9]", file.read(_MESSAGE_QUEUE_BYTES)):
                            kind = CaveatKind.UNREAD_MESSAGE_QUEUE
            except FileNotFoundError:
                continue
            except OSError:
                pass
            if kind:
                self.unread.add(Caveat(kind, name=str(number)))
        if _has_pending_signal(self._process):
            self.unread.add(Caveat(CaveatKind.UNREAD_SIGNALS))
        if any(each.path == AIO_RING for each in mappings):
            self.unread.add(Caveat(CaveatKind.UNREAD_AIO))


def _has_pending_signal(process: Process) -> bool:
    for tid in process.threads():
        with contextlib.suppress(OSError):
            status = read_status(process.folder / f"task/{tid}")
            if int(status["SigPnd"], 16) or int(status["ShdPnd"], 16):
                return True
    return False


def _waiting_in_pipe(link: Path) -> bool:
    """It opens the same end that the process has, which neither side can notice."""
    mode = os.O_RDONLY if link.lstat().st_mode & stat.S_IRUSR else os.O_WRONLY
    try:
        descriptor = os.open(link, mode | os.O_NONBLOCK)
    except PermissionError:
        # Its owner made it for the process, which cannot open the other end either.
        return False
    try:
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    finally:
        os.close(descriptor)


def _filled_sockets(folder: Path) -> set[int]:
    """Returns the inodes of the sockets that have data to read or to send."""
    found = set()
    for name in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError):
            rows = _SOCKET_ROW.findall(read_text(folder / "net" / name))
            found |= {int(inode) for sent, unread, inode in rows if int(sent + unread, 16)}
    if (folder / "ns/net").samefile("/proc/self/ns/net"):
        return found | set(_filled_local_sockets())
    # Only root can ask in another namespace, so any of those may have some.
    rows = read_text(folder / "net/unix").splitlines()[1:]
    return found | {int(each[6]) for each in map(str.split, rows) if len(each) > 6}


def _filled_local_sockets() -> Iterator[int]:
    request = UnixRequest(socket.AF_UNIX, udiag_states=2**32 - 1, udiag_show=_SHOW_QUEUES)
    size = ctypes.sizeof(NetlinkHeader)
    header = NetlinkHeader(size + ctypes.sizeof(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(bytes(header) + bytes(request))
        while data := memoryview(kernel.recv(2**16)):
            while data:
                header = NetlinkHeader.from_buffer_copy(data)
                body, data = data[size : header.nlmsg_len], data[header.nlmsg_len :]
                if header.nlmsg_type != _SOCK_DIAG_BY_FAMILY:
                    if error := -ctypes.c_int32.from_buffer_copy(body).value:
                        raise OSError(f"cannot list the local sockets: {os.strerror(error)}")
                    return
                answer, rest = UnixAnswer.from_buffer_copy(body), body[ctypes.sizeof(UnixAnswer) :]
                if NetlinkAttribute.from_buffer_copy(rest).nla_type == _QUEUES:
                    sizes = UnixQueues.from_buffer_copy(rest, ctypes.sizeof(NetlinkAttribute))
                    # The second figure of a listening socket is its limit.
                    if sizes.udiag_rqueue or (
                        sizes.udiag_wqueue and answer.udiag_state != _LISTENING
                    ):
                        yield answer.udiag_ino

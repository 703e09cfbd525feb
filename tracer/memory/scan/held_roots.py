"""What the kernel holds for a process. Any of it may be the only pointer to a block."""

import abc
import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.memory.reachability.roots import Place
from tracer.process.image.mappings import IO_URING, Mapping
from tracer.process.image.memory import Checkpoint
from tracer.process.proc.process import Process, read_in_ipc_namespace, read_text

# By number: what each descriptor's link says, and its status.
Descriptors = dict[int, tuple[str, os.stat_result]]
# In fdinfo: the user data of epoll, a counter, a registered buffer, and a result with no room.
_HEXADECIMAL = re.compile(r"(?:data: +|eventfd-count: +|\d: 0x)([0-9a-f]+)")
_DECIMAL = re.compile(r"user_data=(\d+)")
_DESCRIBED = {
    "anon_inode:[eventpoll]": Place.EPOLL,
    "anon_inode:[eventfd]": Place.EVENTFD,
    IO_URING: Place.IO_URING,
}


class HeldRoots(abc.ABC):
    """Reads what /proc shows. Reads add up, since a pointer may pass through at any time."""

    def __init__(self, process: Process, checkpoint: Checkpoint) -> None:
        self._process = process
        self._checkpoint = checkpoint
        self._found: set[tuple[Place, bytes]] = set()
        self._bytes = 0
        self.unread: set[Caveat] = set()

    def read_first(self, seconds: float = math.inf) -> None:  # noqa: B027
        """Reads the queues that a pointer is likely to pass through."""

    def read_all(self, mappings: Sequence[Mapping]) -> None:
        folder, descriptors = self._process.live_folder(), self._descriptors()
        self._read_queues(descriptors, mappings)
        for number, (name, _) in descriptors.items():
            if name in _DESCRIBED:
                self._read_text(_DESCRIBED[name], folder / f"fdinfo/{number}", _HEXADECIMAL, 16)
                self._read_text(_DESCRIBED[name], folder / f"fdinfo/{number}", _DECIMAL, 10)
            elif name.startswith("socket:") and _carries_descriptors(folder / f"fdinfo/{number}"):
                self.unread.add(Caveat(CaveatKind.UNREAD_SENT_DESCRIPTORS, name=str(number)))
        self._read_text(Place.EPOLL, folder / "timers", re.compile(r"signal: \d+/(\w+)"), 16)
        inodes = {status.st_ino for _, status in descriptors.values()}
        if any(each.is_io_uring and each.inode not in inodes for each in mappings):
            self.unread.add(Caveat(CaveatKind.UNREAD_CLOSED_IO_URING))
        with contextlib.suppress(OSError):
            for row in read_in_ipc_namespace(folder, Path("/proc/sysvipc/msg")).splitlines()[1:]:
                _, name, _, _, waiting, sender, *_ = row.split()
                if int(waiting) and int(sender) == self._process.pid:
                    self.unread.add(Caveat(CaveatKind.UNREAD_SYSTEM_V_QUEUE, name=name))

    @abc.abstractmethod
    def _read_queues(self, descriptors: Descriptors, mappings: Sequence[Mapping]) -> None:
        """Reads or doubts the pipes, sockets, rings and signals, which /proc does not show."""

    def take(self) -> Iterator[tuple[Place, bytes]]:
        found, self._found, self._bytes = self._found, set(), 0
        for place in {place for place, _ in found}:
            yield place, bytes(8).join(content for each, content in found if each == place)

    def _read_text(self, place: Place, path: Path, pattern: re.Pattern[str], base: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            values = (int(each, base) % 2**64 for each in pattern.findall(read_text(path)))
            self._found.add((place, b"".join(each.to_bytes(8, "little") for each in values)))

    def _descriptors(self) -> Descriptors:
        found = {}
        for link in (self._process.live_folder() / "fd").iterdir():
            with contextlib.suppress(OSError):
                found[int(link.name)] = str(link.readlink()), link.stat()
        return dict(sorted(found.items()))


def _carries_descriptors(info: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(re.search(r"scm_fds:\s*[1-9]", read_text(info)))
    return False

"""The contents of a process's pipes, sockets, rings and signals, read with BPF."""

import contextlib
import functools
import math
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.kernel.memory import KernelMemory, offset
from tracer.memory.reachability.roots import Place
from tracer.memory.scan import queues
from tracer.memory.scan.held_roots import Descriptors, HeldRoots
from tracer.memory.scan.io_uring import ring_contents
from tracer.process.image.mappings import IO_URING, Mapping
from tracer.process.image.memory import Checkpoint
from tracer.process.proc.process import Process

MAX_BYTES = 2**28
# A process makes the queues between its own threads early, so they have low numbers.
_FIRST_QUEUES = 64
_ATTEMPTS = 5
_MQUEUE_MAGIC = 0x19800202
_UNREAD = {
    Place.PIPE: CaveatKind.UNREAD_PIPE,
    Place.SOCKET: CaveatKind.UNREAD_SOCKET,
    Place.IO_URING: CaveatKind.UNREAD_IO_URING,
}


@dataclass(frozen=True)
class _Source:
    place: Place
    contents: Callable[[], Iterator[bytes]]
    # What the scan says if it cannot be read.
    doubt: Caveat
    # Its errors mean nothing once this has gone.
    owner: Path
    inode: int


class KernelRoots(HeldRoots):
    """Reads the queues from the kernel's own structures."""

    def __init__(self, memory: KernelMemory, process: Process, checkpoint: Checkpoint) -> None:
        super().__init__(process, checkpoint)
        self._memory = memory
        self._first: list[_Source] | None = None

    def read_first(self, seconds: float = math.inf) -> None:
        """The queues that a pointer is likely to pass through. The first call lists them."""
        if self._first is None:
            self._first = list(self._queues(self._descriptors(), _FIRST_QUEUES))
        deadline = time.monotonic() + seconds
        for source in self._first:
            with contextlib.suppress(OSError):
                self._read(source, deadline)

    def _read_queues(self, descriptors: Descriptors, mappings: Sequence[Mapping]) -> None:
        for source in (*self._queues(descriptors, math.inf), *self._of_threads()):
            self._checkpoint()
            self._read_or_doubt(source)
        self.unread.update(self._message_queues(descriptors))

    def _read(self, source: _Source, deadline: float = math.inf) -> None:
        parts: list[bytes] = []
        try:
            for part in source.contents() if time.monotonic() < deadline else ():
                parts.append(part)
                self._bytes += len(part)
                if self._bytes > MAX_BYTES:
                    self.unread.add(Caveat(CaveatKind.UNREAD_LARGE_QUEUES, figures=(MAX_BYTES,)))
                if self._bytes > MAX_BYTES or time.monotonic() > deadline:
                    break
        finally:
            self._found.add((source.place, b"".join(parts)))

    def _read_or_doubt(self, source: _Source) -> None:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(OSError):
                self._read(source)
                return
        with contextlib.suppress(OSError):
            if source.owner.stat().st_ino == source.inode:
                self.unread.add(source.doubt)

    def _queues(self, descriptors: Descriptors, most: float) -> Iterator[_Source]:
        folder = self._process.live_folder()
        seen: set[tuple[int, int, int]] = set()
        for number, (name, status) in descriptors.items():
            kinds = {stat.S_IFIFO: Place.PIPE, stat.S_IFSOCK: Place.SOCKET}
            place = Place.IO_URING if name == IO_URING else kinds.get(stat.S_IFMT(status.st_mode))
            key = (status.st_dev, status.st_ino, number * (place == Place.IO_URING))
            if place and key not in seen and len(seen) < most:
                seen.add(key)
                link = folder / f"fd/{number}"
                contents = functools.partial(self._contents, place, number)
                doubt = Caveat(_UNREAD[place], name=str(number))
                yield _Source(place, contents, doubt, link, status.st_ino)

    def _contents(self, place: Place, descriptor: int) -> Iterator[bytes]:
        memory = self._memory
        # One that was opened with O_PATH has nothing behind it.
        if not (owned := memory.follow(self._file(descriptor), "file.private_data")):
            return
        if place == Place.PIPE:
            yield from queues.pipe_contents(memory, owned)
        elif place == Place.SOCKET:
            for queue in queues.socket_queues(memory, memory.follow(owned, "socket.sk")):
                yield from queues.socket_contents(memory, queue)
        else:
            yield from ring_contents(memory, owned, self._ring_users)

    def _file(self, descriptor: int) -> int:
        members = ("task_struct.files", "files_struct.fdt", "fdtable.fd")
        return self._memory.words(self._memory.follow(self._task, *members) + 8 * descriptor, 1)[0]

    @functools.cached_property
    def _task(self) -> int:
        return self._memory.task(self._process.live_folder())

    @functools.cached_property
    def _ring_users(self) -> list[int]:
        """The threads that use io_uring.

        They are listed in advance, since a pause has no time for it.
        """
        return [task for _, task in self._tasks() if self._may_use_rings(task)]

    def _may_use_rings(self, task: int) -> bool:
        with contextlib.suppress(OSError):
            return any(
                self._memory.follow(task, f"task_struct.{each}")
                for each in ("io_uring", "worker_private")
            )
        return True

    def _tasks(self) -> Iterator[tuple[Path, int]]:
        for tid in self._process.threads():
            with contextlib.suppress(OSError):
                folder = self._process.folder / f"task/{tid}"
                yield folder, self._memory.task(folder)

    def _of_threads(self) -> Iterator[_Source]:
        memory, own = self._memory, self._process.live_folder()
        shared = memory.follow(self._task, "task_struct.signal")
        lists = [(own, shared + offset("signal_struct.shared_pending"))]
        files = memory.follow(self._task, "task_struct.files")
        for folder, task in self._tasks():
            lists.append((folder, task + offset("task_struct.pending")))
            with contextlib.suppress(OSError):
                self._found.add((Place.SIGNAL_STACK, b"".join(queues.signal_stack(memory, task))))
                if memory.follow(task, "task_struct.files") not in (files, 0):
                    self.unread.add(Caveat(CaveatKind.UNREAD_THREAD_DESCRIPTORS, name=folder.name))
        for folder, pending in lists:
            with contextlib.suppress(OSError):
                contents = functools.partial(queues.queued_signals, memory, pending)
                yield _Source(
                    Place.SIGNAL,
                    contents,
                    Caveat(CaveatKind.UNREAD_SIGNALS),
                    folder,
                    folder.stat().st_ino,
                )
        contents = functools.partial(queues.aio_requests, memory, self._task)
        yield _Source(Place.AIO, contents, Caveat(CaveatKind.UNREAD_AIO), own, own.stat().st_ino)

    def _message_queues(self, descriptors: Descriptors) -> Iterator[Caveat]:
        """Yields a doubt for each message queue that is not empty.

        Their messages are not read. It is enough to know whether any wait.
        """
        memory = self._memory
        for number in (n for n, (_, status) in descriptors.items() if stat.S_ISREG(status.st_mode)):
            with contextlib.suppress(OSError):
                inode = memory.follow(self._file(number), "file.f_inode")
                if memory.follow(inode, "inode.i_sb", "super_block.s_magic") == _MQUEUE_MAGIC:
                    info = inode - offset("mqueue_inode_info.vfs_inode")
                    if memory.follow(info, "mqueue_inode_info.qsize"):
                        yield Caveat(CaveatKind.UNREAD_MESSAGE_QUEUE, name=str(number))

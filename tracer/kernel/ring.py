"""Empties the kernel's ring of events on a thread, so that a busy Python loses none."""

import collections
import contextlib
import mmap
import os
import select
import struct
import threading
from collections.abc import Iterator

from tracer.kernel.maps import Map

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER_BYTES = 8
_POLL_MS = 20
# Past this, events stay in the kernel's ring, which counts those that do not fit.
_MAX_BACKLOG_BYTES = 128 * 2**20
_length_at = struct.Struct("I").unpack_from


class Ring:
    def __init__(self, ring: Map) -> None:
        self._map = ring
        self._consumer = ring.memory(0, mmap.PAGESIZE)
        size = mmap.PAGESIZE + ring.capacity
        self._shared = mmap.mmap(ring.fd, size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        # Each position is read or written in one access, as the kernel requires.
        self._read_position = memoryview(self._consumer).cast("Q")
        self._write_position = memoryview(self._shared).cast("Q")
        self._words = memoryview(self._shared)[mmap.PAGESIZE :].cast("I")
        self._backlog: collections.deque[bytes] = collections.deque()
        self._backlog_bytes = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self.ready_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._keep_empty, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        os.close(self.ready_fd)

    def take(self) -> Iterator[bytes]:
        """The events so far, oldest first."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.ready_fd)
        self._copy_out()
        for _ in range(len(self._backlog)):
            with self._lock:
                chunk = self._backlog.popleft()
                self._backlog_bytes -= len(chunk)
            at = 0
            while at < len(chunk):
                header = _length_at(chunk, at)[0]
                at += _HEADER_BYTES
                length = header & ~_DISCARDED
                if header == length:
                    yield chunk[at : at + length]
                at += (length + 7) & ~7

    def _keep_empty(self) -> None:
        # Edge-triggered, so that events sent without a wake-up are taken in batches.
        with select.epoll() as poller:
            poller.register(self._map.fd, select.EPOLLIN | select.EPOLLET)
            while not self._closing.is_set():
                poller.poll(_POLL_MS / 1000)
                if self._copy_out():
                    os.eventfd_write(self.ready_fd, 1)

    def _copy_out(self) -> bool:
        capacity = self._map.capacity
        with self._lock:
            if self._backlog_bytes > _MAX_BACKLOG_BYTES:
                return False
            start = end = self._read_position[0]
            written, words = self._write_position[0], self._words
            while end < written and not (header := words[end % capacity >> 2]) & _BUSY:
                end += (_HEADER_BYTES + (header & ~_DISCARDED) + 7) & ~7
            if start == end:
                return False
            first = mmap.PAGESIZE + start % capacity
            chunk = self._shared[first : first + end - start]
            chunk += self._shared[mmap.PAGESIZE : mmap.PAGESIZE + end - start - len(chunk)]
            self._read_position[0] = end
            self._backlog.append(chunk)
            self._backlog_bytes += len(chunk)
            return True

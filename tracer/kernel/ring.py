"""Empties the kernel's ring of events on a thread, so that a busy Python loses none."""

import collections
import contextlib
import mmap
import os
import select
import struct
import threading
import time
from collections.abc import Iterator

from tracer.kernel.maps import Map

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER_BYTES = 8
_POLL_MS = 20
_CHUNK_BYTES = 2**18
# Past this, events stay in the kernel's ring, which counts those that do not fit.
_MAX_BACKLOG_BYTES = 128 * 2**20
_length_at = struct.Struct("I").unpack_from


class Ring:
    """The reader of a BPF ring buffer."""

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

    def take(self, deadline: float) -> Iterator[bytes]:
        """The events so far, oldest first."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.ready_fd)
        self._copy_out()
        for _ in range(len(self._backlog)):
            if time.monotonic() > deadline:
                os.eventfd_write(self.ready_fd, 1)
                return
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
        """Returns whether there was anything to copy."""
        with self._lock:
            first, written = self._read_position[0], self._write_position[0]
            while self._backlog_bytes < _MAX_BACKLOG_BYTES and (chunk := self._next_chunk(written)):
                self._read_position[0] += len(chunk)
                self._backlog.append(chunk)
                self._backlog_bytes += len(chunk)
            return self._read_position[0] != first

    def _next_chunk(self, written: int) -> bytes:
        """Takes whole records, up to the first that is still being written."""
        capacity, words = self._map.capacity, self._words
        start = end = self._read_position[0]
        limit = min(written, start + _CHUNK_BYTES)
        while end < limit and not (header := words[end % capacity >> 2]) & _BUSY:
            end += (_HEADER_BYTES + (header & ~_DISCARDED) + 7) & ~7
        first = mmap.PAGESIZE + start % capacity
        chunk = self._shared[first : first + end - start]
        return chunk + self._shared[mmap.PAGESIZE : mmap.PAGESIZE + end - start - len(chunk)]

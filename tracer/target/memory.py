"""Reading the pages that a process has touched, without touching any other."""

import bisect
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracer.libc import system_call
from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.process import Process

PAGE = mmap.PAGESIZE
PAGE_WORDS = PAGE // 8
# At most IOV_MAX, and small enough to stay in the processor's cache.
BATCH_PAGES = 256

Words = NDArray[np.uint64]
Span = tuple[int, int]
# Called often during long work. It may raise an exception to end that.
Checkpoint = Callable[[], None]


def no_checkpoint() -> None:
    pass


class LiveMemory:
    def __init__(
        self, process: Process, pages: Words, checkpoint: Checkpoint = no_checkpoint
    ) -> None:
        self.pages = pages
        self._checkpoint = checkpoint
        self._process, self._tid = process, process.live_thread()
        self._file = Path(f"/proc/{self._tid}/mem").open("rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def batches(self) -> Iterator[tuple[Words, Words]]:
        """Some pages' addresses, and their words, one row a page. The rows are reused."""
        buffer = np.empty((BATCH_PAGES, PAGE_WORDS), np.uint64)
        for at in range(0, len(self.pages), BATCH_PAGES):
            self._checkpoint()
            pages = self.pages[at : at + BATCH_PAGES]
            self.read_into(pages, buffer[: len(pages)])
            yield pages, buffer[: len(pages)]

    def among(self, pages: Words) -> "LiveMemory":
        return LiveMemory(self._process, pages, self._checkpoint)

    def read_into(self, pages: Words, rows: Words) -> None:
        """A page that is no longer mapped reads as zeros."""
        while len(pages):
            starts = np.flatnonzero(np.append(True, np.diff(pages) != PAGE))
            lengths = np.diff(np.append(starts, len(pages))).astype(np.uint64) * np.uint64(PAGE)
            remote = np.column_stack((pages[starts], lengths))
            local = (ctypes.c_uint64 * 2)(rows.ctypes.data, rows.nbytes)
            spans = (ctypes.addressof(local), 1, remote.ctypes.data, len(remote))
            try:
                done = system_call(SYSTEM_CALLS["process_vm_readv"], self._tid, *spans) // PAGE
            except ProcessLookupError:
                raise
            except OSError:
                # Only /proc reads a page that is protected against reading.
                rows[0] = np.frombuffer(
                    self.read(int(pages[0]), PAGE).ljust(PAGE, b"\0"), np.uint64
                )
                done = 1
            pages, rows = pages[done:], rows[done:]

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes, or none, where nothing is mapped."""
        self._checkpoint()
        try:
            return os.pread(self._file.fileno(), size, address)
        except (OSError, OverflowError):
            return b""


class CopiedMemory:
    """The same view of a copy."""

    def __init__(self, pages: Words, rows: Words) -> None:
        self.pages = pages
        self._rows = rows
        self._bytes = memoryview(rows.reshape(-1).view(np.uint8).data)
        self._index = {page: index for index, page in enumerate(pages.tolist())}

    def batches(self) -> Iterator[tuple[Words, Words]]:
        for at in range(0, len(self.pages), BATCH_PAGES):
            pages = self.pages[at : at + BATCH_PAGES]
            yield pages, self._rows[at : at + len(pages)]

    def among(self, pages: Words) -> "CopiedMemory":
        return CopiedMemory(pages, self._rows[self.pages.searchsorted(pages)])

    def read(self, address: int, size: int) -> bytes:
        """A page that was never touched reads as zeros."""
        index, inside = self._index.get(address - address % PAGE), address % PAGE
        part = min(size, PAGE - inside)
        head = bytes(part if index is None else self._bytes[index * PAGE + inside :][:part])
        return head + self.read(address + part, size - part) if part < size else head


Memory = LiveMemory | CopiedMemory


def is_touched(memory: Memory, address: int) -> bool:
    """To read any other page would bring it into the process's memory."""
    page, pages = address - address % PAGE, memory.pages.data
    index = bisect.bisect_left(pages, page)
    return index < len(pages) and pages[index] == page


def inside(addresses: Words, spans: Sequence[Span]) -> NDArray[np.bool_]:
    if not spans:
        return np.zeros(len(addresses), bool)
    starts, ends = np.array(sorted(spans), np.uint64).T
    index = starts.searchsorted(addresses, "right") - 1
    return np.asarray((index >= 0) & (addresses < np.maximum.accumulate(ends)[index]))

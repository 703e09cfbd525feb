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
Flags = NDArray[np.bool_]
Span = tuple[int, int]
# Called often during long work. It may raise an exception to end that.
Checkpoint = Callable[[], None]


def no_checkpoint() -> None:
    pass


class LiveMemory:
    def __init__(
        self,
        process: Process,
        pages: Words,
        checkpoint: Checkpoint = no_checkpoint,
        unreadable: set[int] | None = None,
    ) -> None:
        self.pages = pages
        # The pages that could not be read, and were given as zeros.
        self.unreadable = set() if unreadable is None else unreadable
        self._checkpoint = checkpoint
        self._process, self._tid = process, process.live_thread()
        self._file = Path(f"/proc/{self._tid}/mem").open("rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def batches(self) -> Iterator[tuple[Words, Words]]:
        """Some pages' addresses, and their words, one row a page. The rows are reused."""
        buffer = np.empty((min(len(self.pages), BATCH_PAGES + 1), PAGE_WORDS), np.uint64)
        for part in batch_slices(self.pages):
            self._checkpoint()
            pages = self.pages[part]
            self.read_into(pages, buffer[: len(pages)])
            yield pages, buffer[: len(pages)]

    def among(self, pages: Words) -> "LiveMemory":
        return LiveMemory(self._process, pages, self._checkpoint, self.unreadable)

    def run_from(self, page: int, most: int) -> Words:
        """The words of up to `most` touched pages in a row."""
        pages = self.pages[_run(self.pages, page, most)]
        return self.first_words(pages, PAGE_WORDS).reshape(-1)

    def first_words(self, pages: Words, count: int) -> Words:
        """One row a page."""
        rows = np.empty((len(pages), count), np.uint64)
        for at in range(0, len(pages), BATCH_PAGES):
            self._checkpoint()
            self.read_into(pages[at : at + BATCH_PAGES], rows[at : at + BATCH_PAGES])
        return rows

    def read_into(self, pages: Words, rows: Words) -> None:
        """As much of each page as a row holds."""
        size = 8 * rows.shape[1]
        while len(pages):
            starts = np.flatnonzero(np.append(True, np.diff(pages) != size))
            lengths = np.diff(np.append(starts, len(pages))).astype(np.uint64) * np.uint64(size)
            remote = np.column_stack((pages[starts], lengths))
            local = (ctypes.c_uint64 * 2)(rows.ctypes.data, rows.nbytes)
            spans = (ctypes.addressof(local), 1, remote.ctypes.data, len(remote))
            try:
                done = system_call(SYSTEM_CALLS["process_vm_readv"], self._tid, *spans) // size
            except ProcessLookupError:
                raise
            except OSError:
                # Only /proc reads a page that is protected against reading.
                if not (content := self.read(int(pages[0]), size)):
                    self.unreadable.add(int(pages[0]))
                rows[0], done = np.frombuffer(content or bytes(size), np.uint64), 1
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
        return ((self.pages[part], self._rows[part]) for part in batch_slices(self.pages))

    def among(self, pages: Words) -> "CopiedMemory":
        return CopiedMemory(pages, self._rows[self.pages.searchsorted(pages)])

    def run_from(self, page: int, most: int) -> Words:
        return self._rows[_run(self.pages, page, most)].reshape(-1)

    def first_words(self, pages: Words, count: int) -> Words:
        return self._rows[self.pages.searchsorted(pages), :count]

    def read(self, address: int, size: int) -> bytes:
        """A page that was never touched reads as zeros."""
        parts = []
        for page in range(address - address % PAGE, address + size, PAGE):
            index = self._index.get(page)
            parts.append(bytes(PAGE) if index is None else self._bytes[index * PAGE :][:PAGE])
        return b"".join(parts)[address % PAGE :][:size]


Memory = LiveMemory | CopiedMemory


def batch_slices(pages: Words) -> Iterator[slice]:
    """A batch repeats the page before it if a pointer could lie across the two."""
    for at in range(0, len(pages), BATCH_PAGES):
        follows = at > 0 and int(pages[at] - pages[at - 1]) == PAGE
        yield slice(at - follows, at + BATCH_PAGES)


def _run(pages: Words, first: int, most: int) -> slice:
    at = bisect.bisect_left(pages.data, first)
    part = pages[at : at + most]
    expected = np.arange(len(part), dtype=np.uint64) * np.uint64(PAGE) + np.uint64(first % 2**64)
    return slice(at, at + int((part == expected).sum()))


def word_at(memory: Memory, address: int) -> int:
    """0 on a page that was never touched."""
    return int.from_bytes(memory.read(address, 8), "little") if is_touched(memory, address) else 0


def words_at(memory: Memory, address: int, count: int) -> Words:
    """For a structure whose values are checked: it has zeros where it cannot be read."""
    return np.frombuffer(memory.read(address, count * 8).ljust(count * 8, b"\0"), np.uint64)


def is_touched(memory: Memory, address: int) -> bool:
    """To read any other page would bring it into the process's memory."""
    page, pages = address - address % PAGE, memory.pages.data
    index = bisect.bisect_left(pages, page)
    return index < len(pages) and pages[index] == page


def inside(addresses: Words, spans: Sequence[Span] | Words) -> Flags:
    if not len(spans):
        return np.zeros(len(addresses), bool)
    rows = np.asarray(spans, np.uint64)
    starts, ends = rows[np.argsort(rows[:, 0], kind="stable")].T
    index = starts.searchsorted(addresses, "right") - 1
    return np.asarray((index >= 0) & (addresses < np.maximum.accumulate(ends)[index]))


def index_in(ordered: Words, values: Words) -> tuple[NDArray[np.intp], Flags]:
    """Where each value is, and whether it is there at all."""
    if not len(ordered):
        return np.zeros(len(values), np.intp), np.zeros(len(values), bool)
    index = np.minimum(ordered.searchsorted(values), len(ordered) - 1)
    return index, ordered[index] == values

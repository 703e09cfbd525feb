"""A process's memory, as the pages that it has touched."""

import bisect
import mmap
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from tracer.arrays import Words

PAGE = mmap.PAGESIZE
PAGE_WORDS = PAGE // 8
# At most IOV_MAX, and small enough to stay in the processor's cache.
BATCH_PAGES = 256
# Called often during long work. It may raise an exception to end that.
Checkpoint = Callable[[], None]


def no_checkpoint() -> None:
    pass


class Memory(Protocol):
    """The touched pages of a live process, or of a copy of it."""

    @property
    def pages(self) -> Words:
        """The address of each page, in order."""

    def batches(self) -> Iterator[tuple[Words, Words]]:
        """Yields some pages' addresses, and their words, one row a page. Rows may be reused."""

    def among(self, pages: Words) -> Memory:
        """Returns the same memory, limited to these pages."""

    def run_from(self, page: int, most: int) -> Words:
        """Returns the words of up to `most` touched pages in a row."""

    def first_words(self, pages: Words, count: int) -> Words:
        """Returns the first words of each page, one row a page."""

    def read(self, address: int, size: int) -> bytes:
        """Returns fewer bytes than were asked for, or none, where nothing is mapped."""


class CopiedMemory:
    """The same view of a copy."""

    def __init__(self, pages: Words, rows: Words) -> None:
        self.pages = pages
        self._rows = rows
        self._bytes = memoryview(rows.reshape(-1).view(np.uint8).data)
        self._index = {page: index for index, page in enumerate(pages.tolist())}

    def batches(self) -> Iterator[tuple[Words, Words]]:
        return ((self.pages[part], self._rows[part]) for part in batch_slices(self.pages))

    def among(self, pages: Words) -> CopiedMemory:
        return CopiedMemory(pages, self._rows[self.pages.searchsorted(pages)])

    def run_from(self, page: int, most: int) -> Words:
        return self._rows[consecutive_pages(self.pages, page, most)].reshape(-1)

    def first_words(self, pages: Words, count: int) -> Words:
        return self._rows[self.pages.searchsorted(pages), :count]

    def read(self, address: int, size: int) -> bytes:
        """A page that was never touched reads as zeros."""
        parts = []
        for page in range(address - address % PAGE, address + size, PAGE):
            index = self._index.get(page)
            parts.append(bytes(PAGE) if index is None else self._bytes[index * PAGE :][:PAGE])
        return b"".join(parts)[address % PAGE :][:size]


def batch_slices(pages: Words) -> Iterator[slice]:
    """A batch repeats the page before it if a pointer could lie across the two."""
    for at in range(0, len(pages), BATCH_PAGES):
        follows = at > 0 and int(pages[at] - pages[at - 1]) == PAGE
        yield slice(at - follows, at + BATCH_PAGES)


def consecutive_pages(pages: Words, first: int, most: int) -> slice:
    at = bisect.bisect_left(pages.data, first)
    part = pages[at : at + most]
    expected = np.arange(len(part), dtype=np.uint64) * np.uint64(PAGE) + np.uint64(first % 2**64)
    return slice(at, at + int((part == expected).sum()))


def word_at(memory: Memory, address: int) -> int:
    """Returns one word, which is 0 on a page that was never touched."""
    return int.from_bytes(memory.read(address, 8), "little") if is_touched(memory, address) else 0


def words_at(memory: Memory, address: int, count: int) -> Words:
    """Returns some words, with zeros where they cannot be read.

    The caller must check their values.
    """
    return np.frombuffer(memory.read(address, count * 8).ljust(count * 8, b"\0"), np.uint64)


def is_touched(memory: Memory, address: int) -> bool:
    """Whether the process has touched the page.

    To read any other page would bring it into the process's memory.
    """
    page, pages = address - address % PAGE, memory.pages.data
    index = bisect.bisect_left(pages, page)
    return index < len(pages) and pages[index] == page

"""A process's memory, as the pages that it has touched."""

import abc
import bisect
import errno
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Words, index_in

PAGE = mmap.PAGESIZE
PAGE_WORDS = PAGE // 8
# Less than IOV_MAX.
BATCH_PAGES = 1000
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


class PagedMemory(abc.ABC):
    """Pages that are somewhere else, and are read anew on each use."""

    def __init__(self, pages: Words, checkpoint: Checkpoint) -> None:
        self.pages = pages
        self._checkpoint = checkpoint

    @abc.abstractmethod
    def read_into(self, pages: Words, rows: Words) -> None:
        """Reads as much of each page as a row holds."""

    def batches(self) -> Iterator[tuple[Words, Words]]:
        buffer = np.empty((min(len(self.pages), BATCH_PAGES + 1), PAGE_WORDS), np.uint64)
        for part in batch_slices(self.pages):
            self._checkpoint()
            pages = self.pages[part]
            self.read_into(pages, buffer[: len(pages)])
            yield pages, buffer[: len(pages)]

    def run_from(self, page: int, most: int) -> Words:
        pages = self.pages[consecutive_pages(self.pages, page, most)]
        return self.first_words(pages, PAGE_WORDS).reshape(-1)

    def first_words(self, pages: Words, count: int) -> Words:
        rows = np.empty((len(pages), count), np.uint64)
        for at in range(0, len(pages), BATCH_PAGES):
            self._checkpoint()
            self.read_into(pages[at : at + BATCH_PAGES], rows[at : at + BATCH_PAGES])
        return rows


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


def gather_words(memory: Memory, addresses: Words) -> Words:
    """Returns the word at each of many aligned addresses, which are in order."""
    found = np.zeros(len(addresses), np.uint64)
    pages = addresses & ~np.uint64(PAGE - 1)
    wanted = pages[np.diff(pages, prepend=np.uint64(1)) > 0]
    for batch, rows in memory.among(wanted[index_in(memory.pages, wanted)[1]]).batches():
        which, places = places_in(batch, addresses)
        found[which] = rows.reshape(-1)[places]
    return found


def places_in(pages: Words, addresses: Words) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns which of the ordered addresses lie on a batch's pages, and at which of its words."""
    first, last = addresses.searchsorted(np.array([pages[0], pages[-1] + PAGE], np.uint64))
    which, near = np.arange(first, last), addresses[first:last]
    if int(pages[-1] - pages[0]) == PAGE * (len(pages) - 1):
        return which, (near - pages[0]).view(np.intp) >> 3
    row, is_there = index_in(pages, near & ~np.uint64(PAGE - 1))
    places = row * PAGE_WORDS + ((near & np.uint64(PAGE - 1)).view(np.intp) >> 3)
    return which[is_there], places[is_there]


def data_spans(file: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the parts of a file that are no holes, in batches that overlap by a page."""
    while start < end:
        try:
            data = os.lseek(file, start, os.SEEK_DATA)
            hole = min(end, os.lseek(file, data, os.SEEK_HOLE))
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        start = data - data % PAGE
        for at in range(start, hole, BATCH_PAGES * PAGE):
            yield max(start, at - PAGE), min(hole, at + BATCH_PAGES * PAGE)
        start = max(hole + -hole % PAGE, start + PAGE)

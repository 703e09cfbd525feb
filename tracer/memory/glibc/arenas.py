"""glibc's arenas, and the lists in which it keeps free chunks that still look used.

Every step is checked against the layouts in malloc/malloc.c and malloc/arena.c. Whatever fails a
check is left out, which can hide a lost block but never invent one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Span, Words
from tracer.process.image.image import LoadedObject
from tracer.process.image.memory import PAGE, Memory, is_touched, word_at, words_at

# glibc's arenas, other than the first, grow in regions that are aligned to this.
GLIBC_ARENA_ALIGNMENT = 2**26
MIN_CHUNK, FLAGS = 32, 15
# In struct malloc_state: ten fast bins (before 2.43), the top chunk and a word precede the bins.
_BINS, _FAST_BINS = 127, 10
_TOP_BEFORE_BINS = 16
_NEXT_AFTER_BINS = _BINS * 16 + 16
# What precedes the bins has grown and shrunk between versions.
_HEADERS, _LEAST_HEADER_WITH_FAST_BINS = (112, 104, 32, 24), 104
_LEAST_EMPTY_BINS = 8
_MAX_ARENAS, _MAX_HEAPS, _MAX_CACHED_CHUNKS = 4096, 2**16, 2_000_000
_MAX_DATA_BYTES, _MAX_TLS_BYTES = 2**24, 2**16
# A thread's cache, by the size of its chunk: where the list heads begin, in 2.26, 2.30 and 2.42.
_CACHE_LAYOUTS = {0x250: 64, 0x290: 128, 0x300: 152}
_CACHE_BINS = 64


@dataclass(frozen=True)
class Region:
    """Chunks that follow each other, from the first up to the top chunk or the closing marks."""

    first: int
    end: int


class Arenas:
    """The arenas of one process, with the regions in which their chunks lie."""

    def __init__(self, memory: Memory, libc: LoadedObject) -> None:
        self._memory = memory
        self._globals = [
            (start, words_at(memory, start, min(segment.memory_size, _MAX_DATA_BYTES) // 8))
            for segment in libc.elf.segments
            if segment.is_data
            for start in [(libc.bias + segment.address) & ~7]
        ]
        # The address of each arena's bins, the main arena's first; and the bytes before them.
        self._bins, self._header = self._find()

    def __bool__(self) -> bool:
        return bool(self._bins)

    def regions(self) -> Iterator[Region | None]:
        """Yields each region of chunks, or None for chunks that cannot be found."""
        for bins in self._bins:
            top = self._word(bins - _TOP_BEFORE_BINS)
            if bins != self._bins[0]:
                yield from self._heaps(bins, top)
            # Until its first use, an arena's top is one of its bins.
            elif top and not bins - self._header <= top <= bins:
                base = self._main_base()
                yield Region(base + -base % 16, top) if 0 < base <= top else None

    def stale_spans(self) -> Iterator[Span]:
        """The top chunks, and the bins. Those point at headers, in the tail of a live block."""
        for bins in self._bins:
            yield bins - self._header, bins + 16 * _BINS
            top = self._word(bins - _TOP_BEFORE_BINS)
            if (size := self._size(top)) >= MIN_CHUNK and (top + size) % PAGE == 0:
                yield top + 16, top + size

    def cached_chunks(self, thread_pointers: list[int]) -> Words | None:
        """Returns the chunks in the fast bins and the threads' caches, or None if there are too
        many.
        """
        found: set[int] = set()
        has_fast_bins = self._header >= _LEAST_HEADER_WITH_FAST_BINS
        for bins in self._bins if has_fast_bins else ():
            heads = words_at(self._memory, bins - _TOP_BEFORE_BINS - 8 * _FAST_BINS, _FAST_BINS)
            for index, head in enumerate(heads.tolist()):
                self._follow(head, MIN_CHUNK + 16 * index, 0, found)
        for pointer in thread_pointers:
            for head, size in self._cache_heads(pointer):
                self._follow(head - 16, size, 16, found)
        return np.array(sorted(found), np.uint64) if len(found) < _MAX_CACHED_CHUNKS else None

    def mapped_bytes(self) -> int | None:
        """Returns the total size of the chunks with a mapping of their own.

        In malloc_par, it is before `sbrk_base`.
        """
        base = self._main_base()
        for _, words in self._globals if base else ():
            for at in np.flatnonzero(words[2:] - np.uint64(base - 15) < 31).tolist():
                size, most = words[at : at + 2].tolist()
                if size <= most and (size | most) % PAGE == 0:
                    return int(size)
        return None

    def _main_base(self) -> int:
        """The main arena grows by brk, and counts in `system_mem` how far."""
        top = self._word(self._bins[0] - _TOP_BEFORE_BINS)
        size = self._size(top)
        return top + size - self._word(self._state_end(self._bins[0]) - 16) if size else 0

    def _state_end(self, bins: int) -> int:
        """Returns where a malloc_state ends.

        After `next` come `next_free`, a count of threads (from 2.23) and two sizes.
        """
        following = bins + _NEXT_AFTER_BINS
        main_third = self._word(self._bins[0] + _NEXT_AFTER_BINS + 16)
        return following + (32 if main_third and main_third % PAGE == 0 else 40)

    def _heaps(self, bins: int, top: int) -> Iterator[Region | None]:
        """Each starts with a struct heap_info. In the first, the arena follows that."""
        arena = bins - self._header
        info_bytes = arena % GLIBC_ARENA_ALIGNMENT
        heap, end = top - top % GLIBC_ARENA_ALIGNMENT, top
        for _ in range(_MAX_HEAPS):
            owner, previous, size = words_at(self._memory, heap, 3).tolist()
            if owner != arena or size > GLIBC_ARENA_ALIGNMENT:
                break
            first = heap + info_bytes if previous else self._state_end(bins)
            yield Region(first + -first % 16, end or heap + size - MIN_CHUNK)
            if not previous:
                return
            heap, end = previous, 0
        yield None

    def _find(self) -> tuple[list[int], int]:
        """An empty bin points at itself, twice."""
        for start, words in self._globals:
            own = np.uint64(start - 16) + np.arange(len(words), dtype=np.uint64) * np.uint64(8)
            empty = np.flatnonzero((words[:-1] == own[:-1]) & (words[1:] == own[:-1]))
            if len(empty) < _LEAST_EMPTY_BINS:
                continue
            # The first bins may be in use. The true start is the one whose ring of arenas closes.
            last = start + 8 * int(empty[-1])
            for bins in range(last - 16 * (_BINS - 1), start + 8 * int(empty[0]) + 1, 16):
                for header in _HEADERS:
                    if ring := self._ring(bins, header):
                        return ring, header
        return [], 0

    def _ring(self, main: int, header: int) -> list[int]:
        ring = [main]
        while len(ring) < _MAX_ARENAS:
            following = self._word(ring[-1] + _NEXT_AFTER_BINS)
            if following + header == main:
                return ring
            if not following or following + header in ring:
                break
            ring.append(following + header)
        return []

    def _cache_heads(self, thread_pointer: int) -> Iterator[tuple[int, int]]:
        """The first block of each list, with the size of its chunk."""
        for cache in self._thread_locals(thread_pointer):
            # A chunk is larger than was asked for if the rest would be too small for another.
            size = self._size(cache - 16)
            if heads_at := _CACHE_LAYOUTS.get(size) or _CACHE_LAYOUTS.get(size - 16):
                heads = words_at(self._memory, cache + heads_at, _CACHE_BINS).tolist()
                sizes = {head: MIN_CHUNK + 16 * index for index, head in enumerate(heads) if head}
                # Every cached chunk has the same key in its second word.
                keys = {self._word(head + 8) for head in sizes}
                is_cache = len(keys) == 1 and 0 not in keys
                if is_cache and all(self._size(head - 16) == size for head, size in sizes.items()):
                    yield from sizes.items()

    def _thread_locals(self, thread_pointer: int) -> Iterator[int]:
        """Yields the pointers in a thread's local storage, below its thread pointer."""
        page = thread_pointer - thread_pointer % PAGE
        for start in range(page, max(0, page - _MAX_TLS_BYTES), -PAGE):
            if not is_touched(self._memory, start):
                return
            words = words_at(self._memory, start, min(PAGE, thread_pointer - start) // 8)
            is_pointer = (words % 16 == 0) & (words > PAGE) & (words < 2**ADDRESS_BITS)
            yield from np.unique(words[is_pointer]).tolist()

    def _follow(self, chunk: int, size: int, link_offset: int, found: set[int]) -> None:
        """A singly linked list of one size. From 2.32, a link is mixed with its own address."""
        is_next = self._size(chunk) == size
        while is_next and chunk not in found and len(found) < _MAX_CACHED_CHUNKS:
            found.add(chunk)
            link = self._word(chunk + 16)
            candidates = (each - link_offset for each in (link ^ (chunk + 16) >> 12, link) if each)
            chunk = next((each for each in candidates if self._size(each) == size), 0)
            is_next = bool(chunk)

    def _size(self, chunk: int) -> int:
        return self._word(chunk + 8) & ~FLAGS if chunk % 16 == 0 else 0

    def _word(self, address: int) -> int:
        return word_at(self._memory, address)

"""glibc's arenas, and the lists in which it keeps free chunks that still look used.

Every step is checked against the layouts in malloc/malloc.c and malloc/arena.c. Whatever fails a
check is left out, which can hide a lost block but never invent one.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Span
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, Memory, is_touched, word_at, words_at

# glibc's arenas, other than the first, grow in regions that are aligned to this.
GLIBC_ARENA_ALIGNMENT = 2**26
# With the tunable glibc.malloc.hugetlb, such a region is four huge pages.
_HEAP_SIZES = (GLIBC_ARENA_ALIGNMENT, 2**23, 2**32)
MIN_CHUNK, FLAGS = 32, 15
# In struct malloc_state: ten fast bins (before 2.43), the top chunk and a word precede the bins.
_BINS, _FAST_BINS = 127, 10
_TOP_BEFORE_BINS = 16
_NEXT_AFTER_BINS = _BINS * 16 + 16
# What precedes the bins has grown and shrunk between versions.
_HEADERS, _LEAST_HEADER_WITH_FAST_BINS = (112, 104, 32, 24), 104
_MAX_ARENAS, _MAX_HEAPS = 4096, 2**16
_MAX_DATA_BYTES, _MAX_TLS_BYTES = 2**24, 2**16
# A thread's cache, by the size of its chunk: where the list heads begin, in 2.26, 2.30 and 2.42.
CACHE_LAYOUTS = {0x250: 64, 0x290: 128, 0x300: 152}
_CACHE_BINS = 64
# The default of M_MMAP_MAX.
_MOST_MAPPINGS = 65536
# How often a word must be seen to be wrong, since a running process only seems so at times.
LOOKS_AT_DAMAGE = 30


@dataclass(frozen=True)
class Region:
    """Chunks that follow each other, from the first up to the top chunk or the closing marks."""

    first: int
    end: int
    # From 0, for the main arena.
    arena: int = 0
    has_top: bool = True


@dataclass(frozen=True)
class FreeList:
    """A singly linked list of free chunks of one size: a fast bin, or one of a thread's cache."""

    first: int
    size: int
    # The links of a cache point at blocks, and those of a fast bin at their headers.
    is_cache: bool


def top_end(top: int, size: int) -> int:
    """Returns where a top chunk with this size word ends, or 0 if it cannot be one."""
    end = top + (size & ~FLAGS)
    return end if top + MIN_CHUNK <= end < 2**ADDRESS_BITS and end % PAGE == 0 else 0


def chunk_size(memory: Memory, chunk: int) -> int:
    return word_at(memory, chunk + 8) & ~FLAGS if chunk % 16 == 0 else 0


class Arenas:
    """The arenas of one process, with the regions in which their chunks lie."""

    def __init__(self, image: ProcessImage, path: str) -> None:
        """`path` is that of the file with glibc's code: its library, or a static program."""
        self._image, self._memory = image, image.memory
        self._globals = [
            (each.start, words_at(image.memory, each.start, min(each.size, _MAX_DATA_BYTES) // 8))
            for each in [m for m in image.mappings if m.path == path and "w" in m.permissions][:4]
        ]
        # The address of each arena's bins, the main arena's first; and the bytes before them.
        self._bins, self._header = self._find()

    def __bool__(self) -> bool:
        return bool(self._bins)

    def regions(self) -> Iterator[Region | None]:
        """Yields each region of chunks, or None for chunks that cannot be found."""
        for arena, bins in enumerate(self._bins):
            top = self.top(arena)
            if arena:
                yield from self._heaps(arena, bins, top)
            elif top:
                base = self.main_base()
                yield Region(base + -base % 16, top) if 0 < base <= top else None

    def main_base(self) -> int:
        return self._word(self._parameters + 16) if self._parameters else self._counted_base()

    def main_bytes(self) -> int:
        """Returns `system_mem`: how much the main arena has got, with what others took by sbrk."""
        return self._word(self._state_end(self._bins[0]) - 16)

    def top(self, arena: int) -> int:
        """Returns where an arena's top chunk is now, or 0 before its first use."""
        bins = self._bins[arena]
        top = self._word(bins - _TOP_BEFORE_BINS)
        return 0 if bins - self._header <= top <= bins else top

    def tops(self) -> tuple[list[Span], list[int]]:
        """Returns each arena's top chunk, and the addresses of the sizes that cannot be right.

        A top chunk is empty if its size is wrong, or if it moves too fast to be read.
        """
        spans, wrong = [], []
        for arena in range(len(self._bins)):
            seen = set()
            for _ in range(LOOKS_AT_DAMAGE):
                seen.add(top := self.top(arena))
                if (end := self._top_end(top)) or not top:
                    break
            else:
                wrong += [top + 8] * (len(seen) == 1)
            spans.append((top, end or top))
        return spans, wrong

    def states(self) -> list[Span]:
        """Returns where the bins are. They point at headers, in the tail of a live block."""
        return [(bins - self._header, bins + 16 * _BINS) for bins in self._bins]

    def free_lists(self) -> Iterator[FreeList]:
        """Yields the fast bins and the lists of the threads' caches, whose chunks look used."""
        has_fast_bins = self._header >= _LEAST_HEADER_WITH_FAST_BINS
        for bins in self._bins if has_fast_bins else ():
            heads = words_at(self._memory, bins - _TOP_BEFORE_BINS - 8 * _FAST_BINS, _FAST_BINS)
            for index, head in enumerate(heads.tolist()):
                if head:
                    yield FreeList(head, MIN_CHUNK + 16 * index, is_cache=False)
        for pointer in {each.thread_pointer for each in self._image.threads}:
            for head, size in self._cache_heads(pointer):
                yield FreeList(head - 16, size, is_cache=True)

    def mapped_bytes(self) -> int | None:
        """Returns the total size of the chunks with a mapping of their own."""
        return self._word(self._parameters) if self._parameters else None

    @functools.cached_property
    def _parameters(self) -> int:
        """The address of `mmapped_mem` in malloc_par, or 0.

        It is two words after the int `n_mmaps_max`, and two before `sbrk_base`.
        """
        base = self._counted_base()
        for start, words in self._globals:
            places = np.flatnonzero(words[:-4].view(np.uint32) == _MOST_MAPPINGS) // 2 + 2
            if base:
                places = np.append(np.flatnonzero(words[2:] - np.uint64(base - 15) < 31), places)
            for at in places.tolist():
                size, most, first = words[at : at + 3].tolist()
                is_base = self._image.mapping_at(first) if self.top(0) else not first
                if size <= most and (size | most) % PAGE == 0 and is_base:
                    return int(start + 8 * at)
        return 0

    def _counted_base(self) -> int:
        """The main arena grows by brk, and counts in `system_mem` how far."""
        top = self.top(0)
        mapping = self._image.mapping_at(top)
        end = self._top_end(top) or (mapping.end if mapping else 0)
        base = end - self.main_bytes()
        return base if base >= PAGE else 0

    def _top_end(self, top: int) -> int:
        """Its page may be newer than the image's list of pages."""
        size = int.from_bytes(self._memory.read(top + 8, 8), "little") if top else 0
        return top_end(top, size)

    def _state_end(self, bins: int) -> int:
        """Returns where a malloc_state ends.

        After `next` come `next_free`, a count of threads (from 2.23) and two sizes.
        """
        following = bins + _NEXT_AFTER_BINS
        main_third = self._word(self._bins[0] + _NEXT_AFTER_BINS + 16)
        return following + (32 if main_third and main_third % PAGE == 0 else 40)

    def _heaps(self, number: int, bins: int, top: int) -> Iterator[Region | None]:
        """Each starts with a struct heap_info. In the first, the arena follows that."""
        arena = bins - self._header
        sizes = (n for n in _HEAP_SIZES if self._has_top(top - top % n, arena, top))
        largest = next(sizes, GLIBC_ARENA_ALIGNMENT)
        info_bytes, heap, end = arena % PAGE, top - top % largest, top
        seen: set[int] = set()
        for _ in range(_MAX_HEAPS):
            owner, previous, size = words_at(self._memory, heap, 3).tolist()
            if owner != arena or not PAGE <= size <= largest or heap in seen:
                break
            seen.add(heap)
            first = heap + info_bytes if previous else self._state_end(bins)
            yield Region(first + -first % 16, end or heap + size - MIN_CHUNK, number, bool(end))
            if not previous:
                return
            heap, end = previous, 0
        yield None

    def _has_top(self, heap: int, arena: int, top: int) -> bool:
        return self._word(heap) == arena and top < heap + self._word(heap + 16)

    def _find(self) -> tuple[list[int], int]:
        """An empty bin points at itself, twice, and the last bin is never used."""
        for start, words in self._globals:
            own = np.uint64(start - 16) + np.arange(len(words), dtype=np.uint64) * np.uint64(8)
            empty = np.flatnonzero((words[:-1] == own[:-1]) & (words[1:] == own[:-1]))
            for last in empty[::-1][: 2 * _BINS].tolist():
                for header in _HEADERS:
                    if ring := self._ring(start + 8 * last - 16 * (_BINS - 1), header):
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
            if heads_at := CACHE_LAYOUTS.get(size) or CACHE_LAYOUTS.get(size - 16):
                heads = words_at(self._memory, cache + heads_at, _CACHE_BINS).tolist()
                sizes = {head: MIN_CHUNK + 16 * index for index, head in enumerate(heads) if head}
                # Every cached chunk has the same key in its second word.
                keys = {self._word(head + 8) for head in sizes}
                is_cache = len(keys) == 1 and 0 not in keys
                # Before 2.29 there is none. A byte then counts the chunks of each list.
                if heads_at == _CACHE_BINS:
                    counts = self._memory.read(cache, _CACHE_BINS)
                    is_cache = list(map(bool, counts)) == list(map(bool, heads))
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

    def _size(self, chunk: int) -> int:
        return chunk_size(self._memory, chunk)

    def _word(self, address: int) -> int:
        return word_at(self._memory, address)


def likely_regions(image: ProcessImage) -> Iterator[Region]:
    """Yields the mappings that start like a heap, for a core that has lost glibc's own data."""
    for each in image.mappings:
        if each.inode or "w" not in each.permissions or not is_touched(image.memory, each.start):
            continue
        # In the heap of a thread's arena, a heap_info and perhaps the arena come first.
        is_aligned = each.start % GLIBC_ARENA_ALIGNMENT == 0
        before, sizes = (
            words_at(image.memory, each.start, PAGE // 8 if is_aligned else 2).reshape(-1, 2).T
        )
        is_first = (sizes & np.uint64(FLAGS) == (5 if is_aligned else 1)) & (sizes > MIN_CHUNK)
        for at in np.flatnonzero(is_first & (sizes < each.size) & ((before == 0) | is_aligned))[
            :1
        ].tolist():
            yield Region(each.start + 16 * at, each.end - MIN_CHUNK, has_top=False)

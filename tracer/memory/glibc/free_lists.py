"""Follows fast bins and threads' caches. From glibc 2.32, a link is mixed with its address."""

from array import array
from collections.abc import Callable

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Flags, Words, index_in
from tracer.memory.glibc.arenas import (
    CACHE_LAYOUTS,
    FLAGS,
    LOOKS_AT_DAMAGE,
    MIN_CHUNK,
    FreeList,
    chunk_size,
)
from tracer.process.image.memory import Memory, gather_words, word_at

# Past this many, it is quicker to read the first word of every chunk of the list's size.
_MOST_SINGLE_READS = 2000
# The sizes of the largest chunks that a fast bin and a thread's cache take.
_LARGEST_FAST, _LARGEST_CACHED = 176, 1040


class ListFollower:
    """Follows free lists through chunks that have been walked."""

    def __init__(self, memory: Memory, headers: Words, sizes: Words) -> None:
        self._memory = memory
        self._headers = headers
        self._sizes = sizes
        self._links: dict[tuple[int, bool], tuple[Words, memoryview]] = {}

    def follow(self, start: FreeList) -> tuple[Words, int]:
        """Returns its chunks, and the address of the link at which it goes wrong, or 0."""
        found: dict[int, None] = {}
        chunk = start.first if chunk_size(self._memory, start.first) == start.size else 0
        while chunk and chunk not in found and len(found) < _MOST_SINGLE_READS:
            found[chunk] = None
            chunk = self._next(chunk, start)
        chunks = np.array(list(found), np.uint64)
        if len(found) == _MOST_SINGLE_READS:
            chunks = max(chunks, self._follow_long(start), key=len)
        link = int(chunks[-1]) + 16 if len(chunks) else 0
        if not link or word_at(self._memory, link) in (0, link >> 12):
            return chunks, 0
        # It may lead on to a chunk that was not walked, but not back into itself.
        following = self._next(link - 16, start)
        is_ended = following and not (chunks == following).any()
        return chunks, 0 if is_ended else link

    def _next(self, chunk: int, start: FreeList) -> int:
        link = word_at(self._memory, chunk + 16)
        for each in filter(None, (link ^ (chunk + 16) >> 12, link)):
            if chunk_size(self._memory, each - 16 * start.is_cache) == start.size:
                return each - 16 * start.is_cache
        return 0

    def _follow_long(self, start: FreeList) -> Words:
        key = start.size, start.is_cache
        if key not in self._links:
            chunks = self._headers[self._sizes == start.size]
            places, back = chunks + np.uint64(16), np.uint64(16 * start.is_cache)
            links = gather_words(self._memory, places)
            following = np.full(len(chunks), -1)
            for values in (links, links ^ places >> np.uint64(12)):
                index, is_chunk = index_in(chunks, values - back)
                following[is_chunk] = index[is_chunk]
            self._links[key] = chunks, following.data
        chunks, links_of = self._links[key]
        index, is_chunk = index_in(chunks, np.array([start.first], np.uint64))
        at, order, is_seen = (
            int(index[0]) if is_chunk[0] else -1,
            array("q"),
            bytearray(len(chunks)),
        )
        while at >= 0 and not is_seen[at]:
            is_seen[at] = True
            order.append(at)
            at = links_of[at]
        return chunks[np.frombuffer(order, np.int64)]


def is_broken(link: int, follow_anew: Callable[[], tuple[Words, int]]) -> bool:
    """A list that is in use seems to go wrong now and then. A damaged one always does."""
    for _ in range(LOOKS_AT_DAMAGE):
        chunks, again = follow_anew()
        if again != link or len(chunks) >= _MOST_SINGLE_READS:
            return again == link
    return True


def look_listed(memory: Memory, starts: Words, usable: Words, arenas: int) -> Flags:
    """Marks the blocks whose first words are those of a chunk on such a list.

    The head of a list that is in use moves too fast to follow it to the chunks further down.
    """
    listed = np.zeros(len(starts), bool)
    chosen = np.flatnonzero(usable < _LARGEST_CACHED)
    starts, sizes = starts[chosen], usable[chosen] + np.uint64(8)
    plain, keys = gather_words(memory, starts), gather_words(memory, starts + np.uint64(8))
    mixed = plain ^ starts >> np.uint64(12)

    def size_at(headers: Words) -> Words:
        is_header = (headers % 16 == 0) & (headers < 2**ADDRESS_BITS)
        places, index = np.unique(
            np.where(is_header, headers, 0) + np.uint64(8), return_inverse=True
        )
        return gather_words(memory, places)[index] & ~np.uint64(FLAGS)

    # A cache links blocks, and marks each with a key that malloc clears. Before 2.34 that is the
    # cache's own address. A fast bin links headers.
    is_cached = (keys != 0) & ((mixed == 0) | (size_at(mixed - np.uint64(16)) == sizes))
    is_cached |= (plain % 16 == 0) & np.isin(size_at(keys - np.uint64(16)), list(CACHE_LAYOUTS))
    is_small = sizes <= _LARGEST_FAST
    is_fast = is_small & ((size_at(mixed) == sizes) | (size_at(plain) == sizes))
    # A block that was never written to may look like the end of a bin. Each arena has only one.
    for size in range(MIN_CHUNK, _LARGEST_FAST + 1, 16):
        is_fast[np.flatnonzero((mixed == 0) & (sizes == size))[:arenas]] = True
    listed[chosen] = is_cached | is_fast
    return listed

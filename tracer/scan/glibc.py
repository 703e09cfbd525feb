"""Where glibc's allocator keeps free chunks. They hold stale pointers, and are no roots.

Every step is checked against the layouts in malloc/malloc.c. Whatever fails a check is left as a
root, which can hide a lost block but never invent one.
"""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.scan.threads import ThreadRoots
from tracer.target.loader import LoadedObject
from tracer.target.memory import Memory, Span, Words, inside, is_touched

# In struct malloc_state: ten fast bins, the top chunk and one more word precede the bins.
_BINS, _FAST_BINS = 127, 10
_TOP_BEFORE_BINS = 16
_NEXT_AFTER_BINS = _BINS * 16 + 16
_MIN_CHUNK, _FLAGS, _IS_MMAPPED = 32, 15, 2
_LEAST_EMPTY_BINS = 8
_MAX_ARENAS, _MAX_FREE_CHUNKS = 4096, 2_000_000
_MAX_DATA_BYTES, _MAX_TLS_BYTES = 2**24, 2**16
# A thread's cache, by the size of its chunk: where the list heads begin, in 2.26, 2.30 and 2.42.
_CACHE_LAYOUTS = {0x250: 64, 0x290: 128, 0x300: 152}
_CACHE_BINS = 64
_pair = struct.Struct("QQ").unpack


def usable_sizes(requested: Words) -> Words:
    """A chunk also has the use of the first word of the next."""
    return np.maximum(
        (requested + np.uint64(23)) & ~np.uint64(15), np.uint64(_MIN_CHUNK)
    ) - np.uint64(8)


class FreeChunks:
    def __init__(self, memory: Memory, libc: LoadedObject, threads: Sequence[ThreadRoots]) -> None:
        self._memory = memory
        self._seen: set[int] = set()
        self.spans: list[Span] = []
        main = self._find_main_arena(libc)
        for bins in self._arenas(main) if main else ():
            self._add_arena(bins)
        for thread in threads if main else ():
            self._add_cache(thread)
        self.is_complete = bool(main) and len(self._seen) < _MAX_FREE_CHUNKS

    def has_freed(self, addresses: Words, sizes: Words) -> NDArray[np.bool_]:
        """Which blocks are free by now, or have given way to a chunk of another size."""
        freed = inside(addresses, self.spans)
        for index, (address, usable) in enumerate(
            zip(addresses.tolist(), usable_sizes(sizes).tolist(), strict=True)
        ):
            is_mapped = is_touched(self._memory, address - 8)
            field = int(self._words(address - 8, 1)[0]) if is_mapped else 0
            spare = (field & ~_FLAGS) - usable
            freed[index] |= spare < 0 or (spare > 2 * _MIN_CHUNK and not field & _IS_MMAPPED)
        return freed

    def _words(self, address: int, count: int) -> Words:
        return np.frombuffer(
            self._memory.read(address, count * 8).ljust(count * 8, b"\0"), np.uint64
        )

    def _header(self, chunk: int) -> tuple[int, int]:
        """A chunk's size, and its first word of data."""
        is_plausible = chunk % 16 == 0 and is_touched(self._memory, chunk + 8)
        data = self._memory.read(chunk + 8, 16) if is_plausible else b""
        size, first = _pair(data) if len(data) == 16 else (0, 0)
        return size & ~_FLAGS, first

    def _find_main_arena(self, libc: LoadedObject) -> int | None:
        """An empty bin points at itself, twice. Returns the address of the bins."""
        for segment in (each for each in libc.elf.segments if each.is_data):
            start = (libc.bias + segment.address) & ~7
            words = self._words(start, min(segment.size, _MAX_DATA_BYTES) // 8)
            own = np.uint64(start - 16) + np.arange(len(words), dtype=np.uint64) * np.uint64(8)
            empty = np.flatnonzero((words[:-1] == own[:-1]) & (words[1:] == own[:-1]))
            if len(empty) >= _LEAST_EMPTY_BINS:
                # The first bins may be in use. The true start is the one whose ring of arenas
                # closes.
                last = start + 8 * int(empty[-1])
                for bins in range(last - 16 * (_BINS - 1), start + 8 * int(empty[0]) + 1, 16):
                    if self._arenas(bins):
                        return bins
        return None

    def _arenas(self, main: int) -> list[int]:
        """The bins of each arena, or nothing if `main` is not the bins of one."""
        # The header before the bins has grown and shrunk between versions.
        for header in (112, 104, 32, 24):
            arenas = [main]
            while len(arenas) < _MAX_ARENAS:
                following = int(self._words(arenas[-1] + _NEXT_AFTER_BINS, 1)[0])
                if following + header == main:
                    return arenas
                if not following or following + header in arenas:
                    break
                arenas.append(following + header)
        return []

    def _add_arena(self, bins: int) -> None:
        first = bins - _TOP_BEFORE_BINS - 8 * _FAST_BINS
        *fast, top, _ = self._words(first, _FAST_BINS + 2).tolist()
        # The arena points at chunk headers, which overlap the tail of the live block before them.
        self.spans.append((bins - _TOP_BEFORE_BINS, bins + 16 * _BINS))
        if (size := self._header(top)[0]) >= _MIN_CHUNK and (top + size) % 4096 == 0:
            self.spans.append((top + 16, top + size))
        for index, head in enumerate(fast):
            if head and self._add_list(head, _MIN_CHUNK + 16 * index, links_to_data=False):
                self.spans.append((first + 8 * index, first + 8 * index + 8))
        for index, chunk in enumerate(self._words(bins, 2 * _BINS)[::2].tolist()):
            previous = head = bins + 16 * index - 16
            while chunk != head and self._is_new(chunk):
                size, following = self._header(chunk)
                if (
                    int(self._words(chunk + 24, 1)[0]) != previous
                    or int(self._words(chunk + size, 1)[0]) != size
                ):
                    break
                self.spans.append((chunk + 16, chunk + size))
                previous, chunk = chunk, following

    def _add_cache(self, thread: ThreadRoots) -> None:
        """One of the thread-local variables, which lie below the thread pointer, points to it."""
        for cache in self._thread_locals(thread):
            heads_at = _CACHE_LAYOUTS.get(self._header(cache - 16)[0])
            if heads_at:
                heads = self._words(cache + heads_at, _CACHE_BINS).tolist()
                sizes = {head: _MIN_CHUNK + 16 * index for index, head in enumerate(heads) if head}
                # Every cached chunk has the same key in its second word.
                keys = {int(self._words(head + 8, 1)[0]) for head in sizes}
                if (
                    len(keys) == 1
                    and 0 not in keys
                    and all(self._header(h - 16)[0] == s for h, s in sizes.items())
                ):
                    for head, size in sizes.items():
                        self._add_list(head - 16, size, links_to_data=True)

    def _thread_locals(self, thread: ThreadRoots) -> Iterator[int]:
        page = thread.thread_pointer - thread.thread_pointer % 4096
        for start in range(page, max(0, page - _MAX_TLS_BYTES), -4096):
            if not is_touched(self._memory, start):
                return
            words = self._words(start, min(512, (thread.thread_pointer - start) // 8))
            yield from np.unique(
                words[(words % 16 == 0) & (words > 4096) & (words < 2**47)]
            ).tolist()

    def _add_list(self, chunk: int, size: int, *, links_to_data: bool) -> bool:
        """A singly linked list of one size. From 2.32, a link is mixed with its own address."""
        added = False
        while self._header(chunk)[0] == size and self._is_new(chunk):
            self.spans.append((chunk + 16, chunk + size + 8))
            added, link = True, self._header(chunk)[1]
            candidates = (
                each - 16 * links_to_data for each in (link ^ (chunk + 16) >> 12, link) if each
            )
            chunk = next((each for each in candidates if self._header(each)[0] == size), 0)
        return added

    def _is_new(self, chunk: int) -> bool:
        is_new = chunk not in self._seen and len(self._seen) < _MAX_FREE_CHUNKS
        self._seen.add(chunk)
        return is_new

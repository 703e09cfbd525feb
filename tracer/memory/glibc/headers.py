"""Steps from one chunk's header to the next, through a region that may be changing."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Flags, Words, index_in
from tracer.memory.glibc.arenas import (
    FLAGS,
    GLIBC_ARENA_ALIGNMENT,
    LOOKS_AT_DAMAGE,
    MIN_CHUNK,
    Region,
    top_end,
)
from tracer.process.image.memory import (
    BATCH_PAGES,
    PAGE,
    PAGE_WORDS,
    Memory,
    places_in,
    word_at,
    words_at,
)

PREVIOUS_IN_USE, IS_MAPPED, NOT_MAIN = 1, 2, 4
# No chunk of an arena has these bits in its size.
_WRONG_BITS = np.uint64(IS_MAPPED | 8)
# glibc leaves two chunks of this size where it could not extend a heap.
_FENCE = 16
# A walk that breaks off may have taken some data for headers just before.
_DOUBTFUL_CHUNKS = 16
# How far back each further try begins. The last starts anew.
_STEPS_BACK = (16, 64, 256, 4096, 2**16, 2**62)
# After a chunk this large, reading ahead is likely to be wasted.
_LARGE_CHUNK = 2**16
_SIFTINGS = 2


@dataclass(frozen=True)
class Headers:
    """The address of each header of a region, up to that of its top chunk or its closing mark."""

    addresses: Words
    # Whether each says that the chunk before it is free, and knows its size.
    follow_free: Flags
    is_complete: bool = False
    # The address of a size that cannot be right, or 0.
    damage: int = 0

    def first(self, count: int) -> Headers:
        return Headers(self.addresses[:count], self.follow_free[:count])


def read_headers(memory: Memory, region: Region, top: Callable[[], int], room: int) -> Headers:
    """Walks a region. `top` tells where its arena's top chunk is by now."""
    found, broken_at = step_through(memory, region, room), []
    for back in _STEPS_BACK:
        if found.is_complete or not 0 < len(found.addresses) < room:
            break
        broken_at.append(int(found.addresses[-1]))
        is_same_heap = not region.arena or top() ^ region.first < GLIBC_ARENA_ALIGNMENT
        if region.has_top and is_same_heap and top() >= region.first:
            region = replace(region, end=top())
        before = int(found.addresses.searchsorted(np.uint64(region.end)))
        kept = max(0, before - back)
        rest = step_through(memory, replace(region, first=int(found.addresses[kept])), room - kept)
        found = Headers(
            np.append(found.addresses[: kept + 1], rest.addresses[1:]),
            np.append(found.follow_free[: kept + 1], rest.follow_free[1:]),
            rest.is_complete,
        )
    if found.is_complete:
        return found
    # What a running program only seemed to do wrong does not stay in one place.
    last = found.addresses[-1:].tolist()
    is_lasting = len(broken_at) == len(_STEPS_BACK) and broken_at[-1:] == last
    for _ in range(LOOKS_AT_DAMAGE * is_lasting):
        near = replace(region, first=int(found.addresses[-_DOUBTFUL_CHUNKS:][0]))
        again = step_through(memory, near, _STEPS_BACK[1])
        is_lasting &= again.addresses[-1:].tolist() == last and not again.is_complete
    is_damage = is_lasting and not is_fence(memory, last[0])
    return replace(found.first(-_DOUBTFUL_CHUNKS), damage=last[0] + 8 if is_damage else 0)


def is_fence(memory: Memory, header: int) -> bool:
    sizes = (word_at(memory, header + at) & ~PREVIOUS_IN_USE for at in (8, 8 + _FENCE))
    return all(each == _FENCE for each in sizes)


def step_through(memory: Memory, region: Region, room: int) -> Headers:
    """Its last header is the first at or past the end, or the first whose size cannot be right."""
    addresses, follow_free = [np.zeros(0, np.uint64)], [np.zeros(0, bool)]
    address, end = region.first, region.end
    pages, previous, is_over, is_top = 1, address, False, False
    while room > 0 and not is_over:
        base = address - address % PAGE
        count = max(1, min(pages, (end + MIN_CHUNK - base) // PAGE + 1))
        # The heap may have grown since its pages were listed.
        if not len(words := memory.run_from(base, count)):
            words = words_at(memory, base, count * PAGE_WORDS)
        # In steps of 16 bytes.
        slots = len(words) // 2
        limit = min(slots, max(0, end - base + 15) // 16)
        found, at = _chain(
            words[1 : 2 * limit : 2], (address - base) // 16, (end + _FENCE - base) // 16
        )
        if is_over := at < slots:
            found = np.append(found, at)
            # Or it may have shrunk.
            is_top = region.has_top and top_end(base + 16 * at, int(words[2 * at + 1])) > end
        headers, address = (base + 16 * found).view(np.uint64), base + 16 * at
        knows_size = words[2 * found] == np.diff(headers, prepend=np.uint64(previous))
        addresses.append(headers)
        follow_free.append(knows_size & (words[2 * found + 1] & np.uint64(PREVIOUS_IN_USE) == 0))
        room, previous = room - len(found), int(headers[-1])
        pages = 1 if address - previous > _LARGE_CHUNK else min(BATCH_PAGES, 4 * pages)
    joined = np.concatenate(addresses)
    return Headers(joined, np.concatenate(follow_free), is_top or bool((joined[-1:] >= end).any()))


def _chain(fields: Words, at: int, last: int) -> tuple[NDArray[np.intp], int]:
    """Returns the slots on the way from `at` whose sizes are possible, and the slot after them.

    Most data that looks like a size is stepped to by nothing. What is left forms long runs.
    """
    slots = np.flatnonzero(
        (fields - np.uint64(MIN_CHUNK) < 16 * last) & (fields & _WRONG_BITS == 0)
    )
    following = slots + (fields[slots] >> np.uint64(4)).view(np.intp)
    chosen = (following <= last) & (slots >= at)
    for _ in range(_SIFTINGS):
        slots, following = slots[chosen], following[chosen]
        is_target = np.zeros(len(fields) + 1, bool)
        is_target[np.minimum(following, len(fields))] = True
        chosen = is_target[slots] | (slots == at)
    slots, following = slots[chosen], following[chosen]
    run_ends = np.flatnonzero(following != np.append(slots[1:], -1)).data
    runs, index = [slots[:0]], bisect.bisect_left(slots.data, at)
    while index < len(slots) and slots.data[index] == at:
        end = run_ends[bisect.bisect_left(run_ends, index)]
        runs.append(slots[index : end + 1])
        at = following.data[end]
        index = bisect.bisect_left(slots.data, at, end)
    return np.concatenate(runs), at


def with_stale_headers(starts: Words, usable: Words, pages: Words, rows: Words) -> NDArray[np.intp]:
    """Returns the blocks on these pages whose headers show that they have been freed since a walk.

    A chunk that merges with the one before it keeps its own words, but that one's size changes.
    """
    blocks, places = places_in(pages, starts - np.uint64(16))
    words, flags = rows.reshape(-1), np.uint64(FLAGS)
    before, fields = words[places], words[places + 1]
    is_stale = fields & ~flags != usable[blocks] + np.uint64(8)
    previous = starts[blocks] - np.uint64(16) - before
    row, is_here = index_in(pages, previous & ~np.uint64(PAGE - 1))
    at = row * PAGE_WORDS + (previous % PAGE // 16 * 2).astype(np.intp)
    is_stale |= (
        is_here & (fields & np.uint64(PREVIOUS_IN_USE) == 0) & (words[at + 1] & ~flags != before)
    )
    # One with a mapping of its own starts at its header.
    return blocks[is_stale & (usable[blocks] % 16 != 0)]

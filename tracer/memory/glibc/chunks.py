"""Walks every chunk of glibc's allocator: which are in use, and which hold only stale pointers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.arrays import Flags, Words, index_in, inside
from tracer.memory.glibc.arenas import FLAGS, MIN_CHUNK, Arenas, Region
from tracer.memory.room import room_for
from tracer.process.image.image import LoadedObject, ProcessImage
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import BATCH_PAGES, PAGE, Memory, word_at

MAX_CHUNKS, _BYTES_A_CHUNK = 30_000_000, 160
_PREVIOUS_IN_USE, _IS_MAPPED = np.uint64(1), np.uint64(2)
_HEADER = np.uint64(16)
# A walk that breaks off may have taken some data for headers just before.
_DOUBTFUL_CHUNKS = 16
# After a chunk this large, reading ahead is likely to be wasted.
_LARGE_CHUNK = 2**16
_NONE = np.zeros(0, np.uint64)


def usable_sizes(requested: Words) -> Words:
    """A chunk also has the use of the first word of the next."""
    return np.maximum((requested + np.uint64(23)) & ~np.uint64(15), MIN_CHUNK) - np.uint64(8)


@dataclass(frozen=True)
class Chunks:
    """Spans are rows of a start and an end."""

    # The blocks in use, in order. One that has a mapping of its own starts at its header.
    starts: Words
    sizes: Words
    # Where every chunk is known, and what holds only stale pointers.
    walked: Words
    stale: Words
    is_complete: bool

    def have_freed(self, memory: Memory, addresses: Words, requested: Words) -> Flags:
        """Which of these blocks are free by now, or have given way to a chunk of another size."""
        index, is_used = index_in(self.starts, addresses)
        is_walked, usable = inside(addresses, self.walked), usable_sizes(requested)
        freed = inside(addresses, self.stale) | (is_walked & ~is_used)
        freed[is_used] |= self.sizes[index[is_used]] - usable[is_used] > 2 * MIN_CHUNK
        for at in np.flatnonzero(~is_walked).tolist():
            freed[at] |= _header_says_freed(memory, int(addresses[at]) - 8, int(usable[at]))
        return freed


NO_CHUNKS = Chunks(_NONE, _NONE, _NONE.reshape(0, 2), _NONE.reshape(0, 2), is_complete=False)


def walk_chunks(image: ProcessImage, libc: LoadedObject) -> Chunks:
    memory = image.memory
    if not (arenas := Arenas(memory, libc)):
        return NO_CHUNKS
    regions, parts, walked = list(arenas.regions()), [(_NONE, _NONE, _NONE > 0)], []
    is_complete, room = all(regions), room_for(MAX_CHUNKS, _BYTES_A_CHUNK)
    for region in sorted(filter(None, regions), key=lambda each: each.first):
        headers, fields, previous_sizes = _headers(memory, region, room)
        is_complete &= len(headers) > 0 and int(headers[-1]) >= region.end
        if len(headers) and int(headers[-1]) < region.end:
            headers = headers[:-_DOUBTFUL_CHUNKS]
        if len(headers) > 1:
            sizes, after = np.diff(headers), slice(1, len(headers))
            is_free = (fields[after] & _PREVIOUS_IN_USE == 0) & (previous_sizes[after] == sizes)
            parts.append((headers[:-1], sizes, is_free))
            walked.append((headers[0], headers[-1]))
            room -= len(sizes)
    headers, sizes, is_free = map(np.concatenate, zip(*parts, strict=True))
    cached = arenas.cached_chunks([each.thread_pointer for each in image.threads])
    index, is_cached = index_in(headers, _NONE if cached is None else cached)
    is_free[index[is_cached]] = True

    starts, sizes = headers + _HEADER, sizes - np.uint64(8)
    stale = np.concatenate(
        (
            np.column_stack((starts[is_free], starts[is_free] + sizes[is_free])),
            np.array(list(arenas.stale_spans()), np.uint64),
        )
    )
    starts, sizes = starts[~is_free], sizes[~is_free]
    spans = np.array(walked, np.uint64).reshape(-1, 2)
    mapped = _mapped_chunks(memory, image.mappings, spans, arenas.mapped_bytes())
    if mapped is not None and len(mapped):
        at = starts.searchsorted(mapped[:, 0])
        starts, sizes = np.insert(starts, at, mapped[:, 0]), np.insert(sizes, at, mapped[:, 1])
    is_complete &= cached is not None and mapped is not None
    return Chunks(starts, sizes, spans, stale, is_complete)


def _header_says_freed(memory: Memory, header: int, usable: int) -> bool:
    """This misses a chunk in a cache, and one that has merged with both its neighbours."""
    field = word_at(memory, header)
    spare = (field & ~FLAGS) - usable
    if spare < 0 or field & int(_IS_MAPPED):
        return spare < 0
    following = word_at(memory, header + (field & ~FLAGS))
    return spare > 2 * MIN_CHUNK or bool(following and not following & int(_PREVIOUS_IN_USE))


def _headers(memory: Memory, region: Region, room: int) -> tuple[Words, Words, Words]:
    """The address of each header, the last one's too, and its two words."""
    parts, address, pages = [(_NONE, _NONE, _NONE)], region.first, 1
    last = region.end + MIN_CHUNK
    while address < last and room > 0:
        base = address - address % PAGE
        words = memory.run_from(base, min(pages, (last - base) // PAGE + 1))
        # In steps of 16 bytes. This loop is the one part of a scan that numpy cannot do.
        steps, places = (words[1::2] >> np.uint64(4)).data, array("q")
        at, note = (address - base) // 16, places.append
        limit = min(len(steps), (region.end - base + 15) // 16)
        if at >= len(steps):
            break
        while at < limit and (step := steps[at]) > 1:
            note(at)
            at += step
        address = base + 16 * at
        is_over = at < len(steps)
        if is_over:
            note(at)
        found = np.frombuffer(places, np.int64)
        parts.append(
            ((base + 16 * found).astype(np.uint64), words[2 * found + 1], words[2 * found])
        )
        if is_over:
            break
        room -= len(places)
        pages = 1 if 16 * (at - places[-1]) > _LARGE_CHUNK else min(BATCH_PAGES, 4 * pages)
    headers, fields, previous_sizes = map(np.concatenate, zip(*parts, strict=True))
    return headers, fields, previous_sizes


def _mapped_chunks(
    memory: Memory, mappings: Sequence[Mapping], walked: Words, total: int | None
) -> Words | None:
    """Rows of a start and a size. Data can look like one, so they must add up to glibc's total."""
    if not total:
        return None if total is None else _NONE.reshape(0, 2)
    anonymous = [(m.start, m.end) for m in mappings if not m.inode and m.path != "[stack]"]
    pages = memory.pages[inside(memory.pages, anonymous) & ~inside(memory.pages, walked)]
    before, fields = memory.first_words(pages, 2).T
    # From 2.43, the size leaves out the header.
    sizes = (fields & ~np.uint64(FLAGS)) + (fields & _HEADER)
    is_header = (before < 2) & (fields & np.uint64(FLAGS) == _IS_MAPPED) & (sizes % PAGE == 0)
    is_header &= (sizes > 0) & (sizes <= total)
    found, end = [], 0
    for start, size in zip(pages[is_header].tolist(), sizes[is_header].tolist(), strict=True):
        if start >= end:
            found.append((start, size))
            end = start + size
    return np.array(found, np.uint64) if sum(size for _, size in found) == total else None

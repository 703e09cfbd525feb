"""Walks every chunk of glibc's allocator: which are in use, and which hold only stale pointers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracer.analysis.turnover import usable_sizes
from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Flags, Span, Words, index_in, inside
from tracer.capture.model.account import Damage, DamageKind
from tracer.memory.glibc.arenas import FLAGS, MIN_CHUNK, Arenas, FreeList, Region
from tracer.memory.glibc.free_lists import ListFollower, is_broken
from tracer.memory.glibc.headers import IS_MAPPED, NOT_MAIN, PREVIOUS_IN_USE, read_headers
from tracer.memory.glibc.pieces import GAP_BYTES, main_pieces
from tracer.memory.room import room_for
from tracer.process.image.image import ProcessImage
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Memory, word_at

MAX_CHUNKS, _BYTES_A_CHUNK = 30_000_000, 160
_HEADER = np.uint64(16)
MAPPED_HEADER = 16
# A walk that runs out of room gives back its last few chunks.
_MARGIN = 32
_NONE, _NO_SPANS = np.zeros(0, np.uint64), np.zeros((0, 2), np.uint64)


def is_mapped(sizes: Words) -> Flags:
    """Marks the blocks that have a mapping of their own, whose sizes are whole pages."""
    return np.asarray(sizes & np.uint64(15) == 0)


def header_inside(sizes: Any) -> Any:
    """Returns how much of each block is a header. One with a mapping of its own starts with it."""
    return (sizes & 15 == 0) * MAPPED_HEADER


@dataclass(frozen=True)
class Chunks:
    """Spans are rows of a start and an end."""

    # The blocks in use, in order. One that has a mapping of its own starts at its header.
    starts: Words
    sizes: Words
    # Where every chunk is known, in order, and the number of the arena there.
    walked: Words = field(default_factory=_NO_SPANS.copy)
    walked_arenas: Sequence[int] = ()
    # The free chunks, from their headers on, and those among them that a thread's cache has.
    free: Words = field(default_factory=_NO_SPANS.copy)
    cached: Words = field(default_factory=_NONE.copy)
    # For each arena: its top chunk, and its own state.
    tops: Sequence[Span] = ()
    states: Sequence[Span] = ()
    is_complete: bool = False
    is_too_large: bool = False
    # What was not found of the blocks with a mapping of their own, by glibc's count of them.
    missed_bytes: int = 0
    damage: tuple[Damage, ...] = ()

    @property
    def stale(self) -> Words:
        """The spans that hold only stale pointers."""
        others = [*self.states, *((start + 16, end) for start, end in self.tops if start < end)]
        blocks = self.free + np.array([16, 8], np.uint64)
        return np.concatenate((blocks, np.array(others, np.uint64).reshape(-1, 2)))

    def has_same(self, starts: Words, sizes: Words) -> Flags:
        """Marks those of another walk's blocks that are still in use."""
        if np.array_equal(starts, self.starts):
            return np.asarray(sizes == self.sizes)
        index, is_same = index_in(self.starts, starts)
        is_same[is_same] = self.sizes[index[is_same]] == sizes[is_same]
        return is_same

    def have_freed(self, memory: Memory, addresses: Words, requested: Words) -> Flags:
        """Which of these blocks are free by now, or have given way to a chunk of another size."""
        index, is_used = index_in(self.starts, addresses)
        is_walked, usable = inside(addresses, self.walked), usable_sizes(requested)
        freed = inside(addresses, self.stale) | (is_walked & ~is_used)
        freed[is_used] |= self.sizes[index[is_used]] - usable[is_used] > 2 * MIN_CHUNK
        for at in np.flatnonzero(~is_walked).tolist():
            freed[at] |= _header_says_freed(memory, int(addresses[at]) - 8, int(usable[at]))
        return freed


NO_CHUNKS = Chunks(_NONE, _NONE)


def walk_chunks(image: ProcessImage, path: str, room: int | None = None) -> Chunks:
    """Walks all arenas. `path` is that of glibc's library, or of a static program.

    It gives up after `room` chunks.
    """
    if not (arenas := Arenas(image, path)):
        return NO_CHUNKS
    regions, total = list(arenas.regions()), arenas.mapped_bytes()
    room = room_for(MAX_CHUNKS, _BYTES_A_CHUNK) if room is None else room
    found = walk_regions(image.memory, filter(None, regions), room, arenas.top, arenas.free_lists)
    tops, wrong_sizes = arenas.tops()
    is_whole = found.is_complete and all(regions)
    if not (is_whole or found.is_too_large) and (top := arenas.top(0)):
        others = [each for each in regions[1:] if each]
        pieces = main_pieces(image, arenas.main_base(), top, others, room)
        if len(pieces) > 1 or (pieces and not regions[0]):
            found = walk_regions(image.memory, pieces + others, room, arenas.top, arenas.free_lists)
            is_whole = found.is_complete and all(regions[1:]) and _are_all(pieces, tops[0], arenas)
    mapped = _mapped_chunks(image.memory, image.mappings, found.walked, total or 0)
    starts, sizes = found.starts, found.sizes
    if len(mapped):
        at = starts.searchsorted(mapped[:, 0])
        starts, sizes = np.insert(starts, at, mapped[:, 0]), np.insert(sizes, at, mapped[:, 1])
    return replace(
        found,
        starts=starts,
        sizes=sizes,
        tops=tops,
        states=arenas.states(),
        missed_bytes=max(0, (total or 0) - int(mapped[:, 1].sum())),
        is_complete=is_whole and int(mapped[:, 1].sum()) == total,
        damage=(*found.damage, *(Damage(DamageKind.SIZE, each) for each in wrong_sizes)),
    )


def _are_all(pieces: Sequence[Region], top: Span, arenas: Arenas) -> bool:
    """Whether they add up to the main arena's size, with the gaps between them or without."""
    gaps = [after.first - before.end for before, after in itertools.pairwise(pieces)]
    size = sum(each.end - each.first for each in pieces) + top[1] - top[0]
    sizes = (size, size + sum(each for each in gaps if each <= GAP_BYTES))
    spare = 2 * MIN_CHUNK * len(pieces)
    return any(abs(each - arenas.main_bytes()) <= spare for each in sizes)


def walk_regions(
    memory: Memory,
    regions: Iterable[Region],
    room: int,
    top_of: Callable[[int], int] = lambda arena: 0,
    free_lists: Callable[[], Iterable[FreeList]] = tuple,
) -> Chunks:
    parts, walked, arenas = [(_NONE, _NONE, _NONE > 0)], [(0, 0)], []
    is_complete, damage = True, []
    for region in sorted(regions, key=lambda each: each.first):
        if not walked[-1][1] <= region.first <= region.end < 2**ADDRESS_BITS:
            is_complete = False
            continue
        found = read_headers(memory, region, functools.partial(top_of, region.arena), room)
        is_complete &= found.is_complete
        damage += [Damage(DamageKind.SIZE, found.damage)] * bool(found.damage)
        if len(headers := found.addresses) > 1:
            is_free = found.follow_free[1:]
            # What was left of a full heap's top chunk may be too small for a bin.
            if not region.has_top and region.arena and found.is_complete:
                is_free[-1] |= not word_at(memory, int(headers[-2]) + 8) & NOT_MAIN
            parts.append((headers[:-1], np.diff(headers), is_free))
            walked.append((int(headers[0]), int(headers[-1])))
            arenas.append(region.arena)
            room -= len(headers)
    headers, sizes, is_free = map(np.concatenate, zip(*parts, strict=True))
    del parts

    def follow_anew(start: FreeList) -> tuple[Words, int]:
        is_current = start in free_lists()
        return ListFollower(memory, headers, sizes).follow(start) if is_current else (_NONE, 0)

    follower, cached = ListFollower(memory, headers, sizes), [_NONE]
    for each in free_lists():
        chunks, bad_link = follower.follow(each)
        index, is_walked = index_in(headers, np.sort(chunks))
        is_free[index[is_walked]] = True
        cached += [chunks] * each.is_cache
        if bad_link and is_broken(bad_link, functools.partial(follow_anew, each)):
            damage.append(Damage(DamageKind.FREE_LIST, bad_link))
    free = np.column_stack((headers[is_free], headers[is_free] + sizes[is_free]))
    starts, sizes = headers[~is_free], sizes[~is_free]
    starts += _HEADER
    sizes -= np.uint64(8)
    return Chunks(
        starts,
        sizes,
        np.array(walked[1:], np.uint64).reshape(-1, 2),
        arenas,
        free,
        np.unique(np.concatenate(cached)),
        is_complete=is_complete,
        is_too_large=room <= _MARGIN,
        damage=tuple(damage),
    )


def _header_says_freed(memory: Memory, header: int, usable: int) -> bool:
    """This misses a chunk in a cache, and one that has merged with both its neighbours."""
    word = word_at(memory, header)
    spare = (word & ~FLAGS) - usable
    if spare < 0 or word & IS_MAPPED:
        return spare < 0
    following = word_at(memory, header + (word & ~FLAGS))
    return spare > 2 * MIN_CHUNK or bool(following and not following & PREVIOUS_IN_USE)


def _mapped_chunks(memory: Memory, mappings: Sequence[Mapping], walked: Words, total: int) -> Words:
    """Returns rows of a start and a size. Data can look like one, so glibc's total is a check."""
    if not total:
        return _NO_SPANS
    anonymous = [(m.start, m.end) for m in mappings if not m.inode and m.path != "[stack]"]
    pages = memory.pages[inside(memory.pages, anonymous) & ~inside(memory.pages, walked)]
    before, fields = memory.first_words(pages, 2).T
    # From 2.43, the size leaves out the header.
    sizes = (fields & ~np.uint64(FLAGS)) + (fields & _HEADER)
    is_header = (before < 2) & (fields & np.uint64(FLAGS) == IS_MAPPED) & (sizes % PAGE == 0)
    is_header &= (sizes > 0) & (sizes <= total)
    found, end = [], 0
    for start, size in zip(pages[is_header].tolist(), sizes[is_header].tolist(), strict=True):
        if start >= end:
            found.append((start, size))
            end = start + size
    is_possible = found and sum(size for _, size in found) <= total
    return np.array(found, np.uint64) if is_possible else _NO_SPANS

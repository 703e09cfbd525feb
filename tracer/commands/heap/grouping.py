"""Adds blocks up by their type, their fate and their holder."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Flags, Records, Words, bytes_on
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.capture.model.census import Fate, Group
from tracer.capture.model.heap import Root
from tracer.memory.block_types.finder import Typed
from tracer.memory.glibc.chunks import Chunks, header_inside
from tracer.memory.reachability.extents import Indexes
from tracer.memory.reachability.graph import Graph
from tracer.memory.reachability.retention import Retention
from tracer.process.image.memory import PAGE, Memory, is_touched

_BLOCKS_AT_A_TIME = 2**19
_GROUPS_WITH_PATHS, _MOST_STEPS, _LONGEST_PATH = 2000, 200, 6
_PAYLOAD_BYTES = 64


@dataclass(frozen=True)
class _Place:
    """What the blocks of a group share, beside their type."""

    fate: Fate
    holder: Root | None = None
    # The type of the lost block that points to them.
    cause: BlockType | None = None
    is_cycle: bool = False


@dataclass
class _Sum:
    resident: int = 0
    # How many blocks have each size.
    counts: Counter[int] = field(default_factory=Counter)
    # The rank and the index of the block that is nearest to its holder.
    nearest: tuple[int, int] = (2**31, 0)


class Grouper:
    """Makes the groups of one process. Each block is added once, by one of the `add` methods."""

    def __init__(self, chunks: Chunks, typed: Typed, pages: Words | None) -> None:
        """`pages` are those in memory or in swap. With none, every block counts as a whole."""
        self._chunks = chunks
        self._typed = typed
        self._pages = pages
        self._sizes = np.unique(chunks.sizes)
        self._sums: dict[tuple[_Place, BlockType], _Sum] = defaultdict(_Sum)
        self._parents: Indexes | None = None

    def add_unscanned(self) -> None:
        for blocks in _parts(np.ones(len(self._chunks.sizes), bool)):
            self._add(blocks, np.zeros_like(blocks), blocks, lambda _: _Place(Fate.UNKNOWN))

    def add_kept(self, retention: Retention) -> None:
        def place(state: int) -> _Place:
            return _Place(
                Fate.SHARED if state % 2 else Fate.RETAINED, retention.holders[state // 2]
            )

        self._parents = retention.parents
        for blocks in _parts(retention.owners >= 0):
            states = 2 * retention.owners[blocks] + retention.is_shared[blocks]
            self._add(blocks, states, retention.ranks[blocks], place)

    def add_lost(self, graph: Graph, is_lost: Flags, is_unproven: Flags) -> None:
        """A block that only lost ones point to goes with the type of the one that came first."""
        lost, (causes, is_cycle) = np.flatnonzero(is_lost), graph.losses(is_lost)
        is_direct = causes == lost

        def place(state: int) -> _Place:
            fate = Fate.UNPROVEN if state & 1 else Fate.LOST
            cause = self._type_of_shape(state // 4 - 1) if state >= 4 else None
            return _Place(fate, cause=cause, is_cycle=bool(state & 2))

        for part in _parts(np.ones(len(lost), bool)):
            states = np.where(
                is_direct[part], 2 * is_cycle[part], 4 + 4 * self._shapes(causes[part])
            )
            self._add(lost[part], states + is_unproven[causes[part]], part, place)

    def groups(self, pid: int, payloads: Memory | None) -> list[Group]:
        """Returns them, the largest first."""
        found = []
        ranked = sorted(self._sums.items(), key=lambda each: -each[1].resident)
        for rank, ((place, kind), total) in enumerate(ranked):
            block, counts = total.nearest[1], total.counts
            path: tuple[BlockType, ...] = (place.cause,) if place.cause else ()
            if place.holder and rank < _GROUPS_WITH_PATHS:
                path = tuple(each for each in self._path_to(block) if each != kind)
            found.append(
                Group(
                    pid,
                    kind,
                    place.fate,
                    sum(size * count for size, count in counts.items()),
                    counts.total(),
                    max(counts, key=counts.__getitem__),
                    total.resident,
                    place.holder,
                    path,
                    place.is_cycle,
                    self._payload(payloads, block, kind) if payloads else None,
                )
            )
        return found

    def _add(
        self, blocks: Records, states: Records, ranks: Records, place_of: Callable[[int], _Place]
    ) -> None:
        state_values = np.unique(states)
        shape_count = len(self._typed.types) * len(self._sizes)
        keys = state_values.searchsorted(states) * shape_count + self._shapes(blocks)
        rows = np.unique(keys)
        index = rows.searchsorted(keys)
        nearest = np.full(len(rows), 2**62)
        np.minimum.at(nearest, index, ranks.astype(np.int64) << 31 | blocks)
        counts, absent = np.bincount(index), np.bincount(index, self._absent_bytes(blocks))
        for key, count, missing, first in zip(
            rows.tolist(), counts.tolist(), absent.tolist(), nearest.tolist(), strict=True
        ):
            state, shape = divmod(key, shape_count)
            total = self._sums[place_of(int(state_values[state])), self._type_of_shape(shape)]
            total.counts[size := self._size_of_shape(shape)] += count
            total.resident += max(0, size * count - int(missing))
            total.nearest = min(total.nearest, divmod(first, 2**31))

    def _shapes(self, blocks: Records) -> NDArray[np.int64]:
        """Returns a number for each block's type and size."""
        numbers = self._typed.numbers[blocks].astype(np.int64)
        return numbers * len(self._sizes) + self._sizes.searchsorted(self._chunks.sizes[blocks])

    def _size_of_shape(self, shape: int) -> int:
        size = int(self._sizes[shape % len(self._sizes)])
        return size - int(header_inside(size))

    def _type_of_shape(self, shape: int) -> BlockType:
        number = shape // len(self._sizes)
        return self._typed.types[number] if number else BlockType(size=self._size_of_shape(shape))

    def _absent_bytes(self, blocks: Records) -> NDArray[np.int64]:
        """Only a large block can have pages that were never touched."""
        absent = np.zeros(len(blocks), np.int64)
        if self._pages is not None:
            is_large = self._chunks.sizes[blocks] > PAGE
            starts, sizes = (
                self._chunks.starts[blocks[is_large]],
                self._chunks.sizes[blocks[is_large]],
            )
            absent[is_large] = sizes.view(np.int64) - bytes_on(self._pages, starts, starts + sizes)
        return absent

    def _path_to(self, block: int) -> list[BlockType]:
        chain: list[int] = []
        while self._parents is not None and len(chain) < _MOST_STEPS:
            if (block := int(self._parents[block])) < 0:
                break
            chain.append(block)
        shapes = dict.fromkeys(self._shapes(np.array(chain[::-1], np.intp)).tolist())
        return list(dict.fromkeys(map(self._type_of_shape, shapes)))[:_LONGEST_PATH]

    def _payload(self, memory: Memory, block: int, kind: BlockType) -> str:
        start, size = int(self._chunks.starts[block]), int(self._chunks.sizes[block])
        start += header_inside(size)
        content = (
            memory.read(start, min(size, _PAYLOAD_BYTES)) if is_touched(memory, start) else b""
        )
        is_text = kind.kind == TypeKind.TEXT
        return (content.partition(b"\0")[0] if is_text else content).decode("latin-1")


def _parts(chosen: Flags) -> Iterator[NDArray[np.intp]]:
    for first in range(0, len(chosen), _BLOCKS_AT_A_TIME):
        if len(part := np.flatnonzero(chosen[first : first + _BLOCKS_AT_A_TIME])):
            yield part + first

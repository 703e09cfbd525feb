"""The pointers between blocks, and what follows from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.arrays import Flags, Span, Words, inside
from tracer.memory.reachability.extents import Indexes
from tracer.memory.room import room_for

# The address of each pointer, and the block that it points to.
Roots = tuple[Words, Indexes]
MAX_POINTERS, _BYTES_A_POINTER = 300_000_000, 48


class TooManyPointers(Exception):
    """The graph would take more memory than memtrace may use."""


class Graph:
    """A graph with a node for each block, and an edge for each pointer."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._edges = [(np.zeros(0, np.int32), np.zeros(0, np.int32))]
        self._roots = [(np.zeros(0, np.uint64), np.zeros(0, np.int32))]
        self._size = 0
        self._room = room_for(MAX_POINTERS, _BYTES_A_POINTER)

    def __len__(self) -> int:
        """How many pointers have been added."""
        return self._size

    def add(self, addresses: Words, sources: Indexes, targets: Indexes) -> None:
        is_root = sources < 0
        self.add_roots(addresses[is_root], targets[is_root])
        is_edge = ~is_root & (sources != targets)
        is_edge[1:] &= (sources[1:] != sources[:-1]) | (targets[1:] != targets[:-1])
        self._edges.append((sources[is_edge], targets[is_edge]))
        self._size += len(self._edges[-1][0])

    def add_roots(self, addresses: Words, targets: Indexes) -> None:
        self._roots.append((addresses, targets))
        self._size += len(targets)
        if self._size > self._room:
            raise TooManyPointers

    def keep(self, targets: Indexes, place: int) -> None:
        """Adds roots that are all in one place."""
        self.add_roots(np.full(len(targets), place, np.uint64), targets)

    def roots(self) -> Roots:
        self._roots = [_joined(self._roots)]
        return self._roots[0]

    def take_roots(self, spans: Sequence[Span] | Words) -> Roots:
        """Removes the roots that lie in the spans, and returns them."""
        addresses, targets = self.roots()
        taken = inside(addresses, spans)
        self._roots = [(addresses[~taken], targets[~taken])]
        return addresses[taken], targets[taken]

    def reach(self) -> Words:
        """Returns for each block the address of the nearest root that leads to it, or 0 if it is
        lost.
        """
        addresses, targets = self.roots()
        held_by = np.zeros(self._blocks + 1, np.uint64)
        # Of several roots, the lowest address wins: that is a global, if there is one.
        held_by[targets[::-1]] = addresses[::-1]
        sources, ends = self._all_edges()
        if not len(sources) or held_by[:-1].all():
            return held_by[:-1]

        from scipy.sparse.csgraph import breadth_first_order

        start, direct = self._blocks, np.flatnonzero(held_by).astype(np.int32)
        matrix = _matrix(
            np.append(sources, np.full(len(direct), start, np.int32)),
            np.append(ends, direct),
            start + 1,
        )
        parents = breadth_first_order(matrix, start)[1]
        is_top = (parents < 0) | (parents == start)
        tops = np.where(is_top, np.arange(start + 1, dtype=np.int32), parents)
        # Each round halves the distance to the top, so a list of a million takes twenty.
        while not is_top[tops].all():
            tops = tops[tops]
        result: Words = held_by[tops[:-1]]
        return result

    def indirectly_lost(self, lost: Flags) -> Flags:
        """Marks the blocks that another lost block points to.

        One block of a lost cycle is lost directly.
        """
        sources, targets = self._all_edges()
        among = lost[sources] & lost[targets]
        sources, targets = sources[among], targets[among]
        indirect = np.zeros(self._blocks, bool)
        if len(sources):
            from scipy.sparse.csgraph import connected_components

            count, groups = connected_components(
                _matrix(sources, targets, self._blocks), connection="strong"
            )
            is_entered = np.zeros(count, bool)
            is_entered[groups[targets[groups[sources] != groups[targets]]]] = True
            first = np.unique(groups, return_index=True)[1]
            indirect[targets] = True
            indirect[first[~is_entered]] = False
        return indirect

    def among(self, chosen: Flags) -> Graph:
        """The edges between some blocks, numbered anew, with no roots."""
        sources, targets = self._all_edges()
        kept, numbers = chosen[sources] & chosen[targets], renumbered(chosen)
        part = Graph(int(chosen.sum()))
        part._edges = [(numbers[sources[kept]], numbers[targets[kept]])]
        return part

    def add_among(self, other: Graph, chosen: Flags, held_by: Words) -> None:
        """Adds another graph's pointers to the chosen blocks, which are those of this one.

        `held_by` has the root of each block that is not chosen.
        """
        numbers, (addresses, targets) = renumbered(chosen), other.roots()
        self.add_roots(addresses[chosen[targets]], numbers[targets[chosen[targets]]])
        sources, targets = other._all_edges()
        sources, targets = sources[chosen[targets]], targets[chosen[targets]]
        self.add(
            held_by[sources], np.where(chosen[sources], numbers[sources], -1), numbers[targets]
        )

    def _all_edges(self) -> tuple[Indexes, Indexes]:
        self._edges = [_joined(self._edges)]
        return self._edges[0]


def renumbered(chosen: Flags) -> Indexes:
    """Each block's number among the chosen ones."""
    return np.cumsum(chosen, dtype=np.int32) - np.int32(1)


def _joined(parts: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    first, second = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (np.concatenate(first), np.concatenate(second))


def _matrix(sources: Indexes, targets: Indexes, size: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(sources)), (sources, targets)), shape=(size, size))

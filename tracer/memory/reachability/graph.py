"""The pointers between blocks, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from tracer.arrays import Flags, Span, Words, inside
from tracer.imports import only_what_is_used
from tracer.memory.reachability.extents import Indexes
from tracer.memory.room import room_for

# The address of each pointer, and the block that it points to.
Roots = tuple[Words, Indexes]
_BLOCKS_AT_A_TIME, _MANY_POINTERS = 2**15, 16
MAX_POINTERS, _BYTES_A_POINTER = 300_000_000, 48


class TooManyPointers(Exception):
    """The graph would take more memory than memtrace may use."""


@dataclass(frozen=True)
class Forest:
    """The shortest paths from some blocks to all that they lead to."""

    # The blocks that were reached, the nearest first.
    order: Indexes
    # For every block: the one before it on its path, or a negative number.
    parents: Indexes

    def tops(self) -> Indexes:
        """Returns where each block's path starts. One that was not reached stands for itself."""
        tops = np.where(
            self.parents < 0, np.arange(len(self.parents), dtype=np.int32), self.parents
        )
        # A part is small enough for the processor's cache, and its parents are in it or before it.
        # Each round halves the distance to the top.
        for first in range(0, len(self.order), _BLOCKS_AT_A_TIME):
            pending = self.order[first : first + _BLOCKS_AT_A_TIME].astype(np.intp)
            while len(pending):
                tops[pending] = above = tops[tops[pending]]
                pending = pending[self.parents[above] >= 0]
        return tops


class Graph:
    """A graph with a node for each block, and an edge for each pointer."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._edges = [(np.zeros(0, np.int32), np.zeros(0, np.int32))]
        self._roots = [(np.zeros(0, np.uint64), np.zeros(0, np.int32))]
        self._firsts: Indexes | None = None
        self._size = 0
        self._room = room_for(MAX_POINTERS, _BYTES_A_POINTER)

    @classmethod
    def of_edges(cls, blocks: int, sources: Indexes, targets: Indexes) -> Graph:
        """Takes edges that are in the order of their sources."""
        graph = cls(blocks)
        graph._edges = [(sources, targets)]
        return graph

    def __len__(self) -> int:
        """How many pointers have been added."""
        return self._size

    def add(self, addresses: Words, sources: Indexes, targets: Indexes) -> None:
        is_root = sources < 0
        self.add_roots(addresses[is_root], targets[is_root])
        is_edge = ~is_root & (sources != targets)
        is_edge[1:] &= (sources[1:] != sources[:-1]) | (targets[1:] != targets[:-1])
        sources, targets = sources[is_edge], targets[is_edge]
        # A large block may point to the same few others again and again.
        if len(sources) > _MANY_POINTERS * (1 + np.count_nonzero(sources[1:] != sources[:-1])):
            pairs = np.sort(sources.astype(np.int64) << 32 | targets)
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]
            sources, targets = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        self._edges.append((sources, targets))
        self._size += len(sources)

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
        """Returns the address of the nearest root that leads to each block, or 0 if it is lost."""
        addresses, targets = self.roots()
        held_by = np.zeros(self._blocks, np.uint64)
        # Of several roots, the lowest address wins: that is a global, if there is one.
        held_by[targets[::-1]] = addresses[::-1]
        forest = self.search(np.flatnonzero(held_by).astype(np.int32))
        return held_by[forest.tops()]

    def search(self, starts: Indexes) -> Forest:
        """Searches breadth first from some blocks, all different."""
        sources, targets = self.edges()
        if not len(sources) or len(starts) in (0, self._blocks):
            return Forest(starts, np.full(self._blocks, -1, np.int32))
        # One more node points to all the starts.
        top = self._blocks
        if self._firsts is None:
            self._firsts = _first_edges(sources, top)
        firsts = np.append(self._firsts, np.int32(len(targets) + len(starts)))
        order, parents = _run(
            "breadth_first_order", firsts, np.append(targets, starts), i_start=top
        )
        parents[starts] = -1
        return Forest(order[1:], parents[:-1])

    def indirectly_lost(self, lost: Flags) -> Flags:
        """Marks the blocks that another lost block points to.

        One block of a lost cycle is lost directly.
        """
        sources, targets = self.among(lost).edges()
        indirect, members = np.zeros(self._blocks, bool), np.flatnonzero(lost)
        if len(sources):
            firsts = _first_edges(sources, len(members))
            count, groups = _run("connected_components", firsts, targets, connection="strong")
            is_entered = np.zeros(count, bool)
            is_entered[groups[targets[groups[sources] != groups[targets]]]] = True
            first = np.zeros(count, np.int32)
            first[groups[::-1]] = members[::-1]
            indirect[members[targets]] = True
            indirect[first[~is_entered]] = False
        return indirect

    def losses(self, is_lost: Flags) -> tuple[Indexes, Flags]:
        """Returns two things about each lost block: the directly lost one that it hangs from, or
        itself; and whether it is lost directly although another points to it, as in a cycle.
        """
        lost, among = np.flatnonzero(is_lost).astype(np.int32), self.among(is_lost)
        is_direct = ~among.indirectly_lost(np.ones(len(lost), bool))
        forest = among.search(np.flatnonzero(is_direct).astype(np.int32))
        is_entered = np.zeros(len(lost), bool)
        is_entered[among.edges()[1]] = True
        return lost[forest.tops()], is_direct & is_entered

    def among(self, chosen: Flags) -> Graph:
        """The edges between some blocks, numbered anew, with no roots."""
        sources, targets = self.edges()
        kept, numbers = chosen[sources] & chosen[targets], renumbered(chosen)
        return Graph.of_edges(int(chosen.sum()), numbers[sources[kept]], numbers[targets[kept]])

    def add_among(self, other: Graph, chosen: Flags, held_by: Words) -> None:
        """Adds another graph's pointers to the chosen blocks, which are those of this one.

        `held_by` has the root of each block that is not chosen.
        """
        numbers, (addresses, targets) = renumbered(chosen), other.roots()
        self.add_roots(addresses[chosen[targets]], numbers[targets[chosen[targets]]])
        sources, targets = other.edges()
        sources, targets = sources[chosen[targets]], targets[chosen[targets]]
        self.add(
            held_by[sources], np.where(chosen[sources], numbers[sources], -1), numbers[targets]
        )

    def edges(self) -> tuple[Indexes, Indexes]:
        """Returns each edge's source and target, in the order of the sources."""
        if len(self._edges) > 1:
            sources, targets = _joined(self._edges)
            if (sources[1:] < sources[:-1]).any():
                order = np.argsort(sources, kind="stable")
                sources, targets = sources[order], targets[order]
            self._edges, self._firsts = [(sources, targets)], None
        return self._edges[0]


def renumbered(chosen: Flags) -> Indexes:
    """Each block's number among the chosen ones."""
    return np.cumsum(chosen, dtype=np.int32) - np.int32(1)


def _joined(parts: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    first, second = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (np.concatenate(first), np.concatenate(second))


def _first_edges(sources: Indexes, size: int) -> Indexes:
    """Returns where each node's edges begin, and where the last one's end."""
    firsts = np.zeros(size + 1, np.int32)
    np.add.at(firsts[1:], sources, np.int32(1))
    return np.cumsum(firsts, out=firsts)


def _run(algorithm: str, firsts: Indexes, targets: Indexes, **options: Any) -> Any:
    """Runs one of scipy's algorithms for graphs. To import all of scipy.sparse takes 0.3 s."""
    # It wants a weight for each edge, and never reads one. These take no memory.
    weights, size = np.broadcast_to(1.0, len(targets)), len(firsts) - 1
    with only_what_is_used():
        matrix = sparse.csr_array((weights, targets, firsts), shape=(size, size))
        return getattr(csgraph, algorithm)(matrix, **options)

"""The pointers between blocks, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.target.memory import PAGE_WORDS, Span, Words, inside

Indexes = NDArray[np.int32]
Flags = NDArray[np.bool_]
# The address of each pointer, and the block that it points to.
Roots = tuple[Words, Indexes]
MAX_POINTERS = 300_000_000


class TooManyPointers(Exception):
    pass


@dataclass(frozen=True)
class Extents:
    """Blocks in the order of their addresses, none inside another."""

    starts: Words
    # A pointer refers to a block up to its `sizes`. The block's own words go on to `usable`.
    sizes: Words
    usable: Words

    def __len__(self) -> int:
        return len(self.starts)

    def where(self, chosen: Flags) -> "Extents":
        return Extents(self.starts[chosen], self.sizes[chosen], self.usable[chosen])

    def targets(self, values: Words) -> tuple[Flags, Indexes]:
        """Which values point into a block, and those blocks."""
        index = self.starts.searchsorted(values, "right") - 1
        hit = values - self.starts[index] < self.sizes[index]
        return hit, index[hit].astype(np.int32)

    def pointers_in(self, pages: Words, rows: Words) -> tuple[Words, Indexes, Indexes]:
        """Each pointer's address, the block that it lies in (or -1), and the block it points to."""
        words = rows.reshape(-1)
        span = self.starts[-1] + self.sizes[-1] - self.starts[0]
        places = np.flatnonzero(words - self.starts[0] < span)
        hit, targets = self.targets(words[places])
        places = places[hit]
        addresses = pages[places // PAGE_WORDS] + (places % PAGE_WORDS * 8).astype(np.uint64)
        index = self.starts.searchsorted(addresses, "right") - 1
        sources = np.where(addresses - self.starts[index] < self.usable[index], index, -1)
        return addresses, sources.astype(np.int32), targets


class Graph:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._edges = [(np.zeros(0, np.int32), np.zeros(0, np.int32))]
        self._roots = [(np.zeros(0, np.uint64), np.zeros(0, np.int32))]
        self._size = 0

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
        if self._size > MAX_POINTERS:
            raise TooManyPointers

    def roots(self) -> Roots:
        self._roots = [_joined(self._roots)]
        return self._roots[0]

    def take_roots(self, spans: Sequence[Span]) -> Roots:
        """Removes the roots that lie in the spans, and returns them."""
        addresses, targets = self.roots()
        taken = inside(addresses, spans)
        self._roots = [(addresses[~taken], targets[~taken])]
        return addresses[taken], targets[taken]

    def reach(self) -> Words:
        """For each block, the address of the nearest root that leads to it, or 0 if it is lost."""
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
        """Those that another lost block points to. One block of a lost cycle is lost directly."""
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

    def among(self, chosen: Flags) -> "Graph":
        """The edges between some blocks, numbered anew, with no roots."""
        sources, targets = self._all_edges()
        kept, numbers = chosen[sources] & chosen[targets], renumbered(chosen)
        part = Graph(int(chosen.sum()))
        part._edges = [(numbers[sources[kept]], numbers[targets[kept]])]
        return part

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

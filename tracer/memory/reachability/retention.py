"""Who keeps each block, and whether it would go if that holder let go.

Globals come first. A thread's pointers to what a global keeps are passed over: they come and go,
and many are stale.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracer.arrays import Flags, Words
from tracer.capture.model.heap import Root, RootKind
from tracer.memory.reachability.extents import Indexes
from tracer.memory.reachability.graph import Graph
from tracer.memory.reachability.root_names import RootNames

# What is shared goes to the nearest holder. Where that splits a large structure, as between the
# head and the tail of a list, a few holders take all that they lead to.
_CLAIMS, _LEAST_SHARE_TO_CLAIM = 3, 0.05
_EDGES_AT_A_TIME = 2**20
# That of std::deque.
_LARGEST_CONTAINER = 80


class Retention:
    """Each array has one element for each block."""

    def __init__(self, graph: Graph, held_by: Words, sizes: Words, names: RootNames) -> None:
        """`held_by` has a root for each block that is not lost, also from outside the graph."""
        self._graph = graph
        # An index into `holders`, or -1 if the block is lost.
        self.owners = np.full(len(sizes), -1, np.int32)
        self.is_shared = np.zeros(len(sizes), bool)
        # The block before it on a path from its holder, or a negative number.
        self.parents = np.full(len(sizes), -1, np.int32)
        # Lower for a block that is nearer to its holder.
        self.ranks = np.zeros(len(sizes), np.int32)

        self.holders: list[Root] = []
        self._numbers: dict[Root, int] = {}

        addresses, targets = graph.roots()
        holders = self._holders_at(addresses, names)
        is_global = np.array([each.kind == RootKind.GLOBAL for each in self.holders], bool)[holders]
        for chosen in (is_global, ~is_global):
            chosen = chosen & (self.owners[targets] < 0)
            self._add(holders[chosen], targets[chosen], sizes)
        rest = np.flatnonzero((self.owners < 0) & (held_by > 0))
        self.owners[rest] = self._holders_at(held_by[rest], names)

    def _holders_at(self, roots: Words, names: RootNames) -> Indexes:
        ordered = np.sort(roots)
        firsts, variables = names.variables(ordered[np.diff(ordered, prepend=np.uint64(0)) > 0])
        # A thread's stack and its own variables are one holder.
        variables = [replace(each, kind=RootKind.STACK) if each.tid else each for each in variables]
        numbers = [self._numbers.setdefault(each, len(self._numbers)) for each in variables]
        self.holders = list(self._numbers)
        return np.array(numbers, np.int32)[firsts.searchsorted(roots, "right") - 1]

    def _add(self, holders: Indexes, targets: Indexes, sizes: Words) -> None:
        """Gives an owner to each block that these roots lead to, and that has none yet."""
        if not len(targets):
            return
        is_open = self.owners < 0
        self._take(holders, targets, is_open)
        is_open &= self.owners >= 0
        holders = self._join_members(holders, targets, is_open)
        # A block that two holders lead to lies beyond some pointer between their blocks.
        is_entry = np.zeros(len(sizes), bool)
        for _, ends in self._crossings(holders, targets, is_open):
            is_entry[ends] = True
        shared = self._graph.search(np.flatnonzero(is_entry & is_open).astype(np.int32)).order
        self.is_shared[shared[is_open[shared]]] = True

        is_open &= self.is_shared
        for _ in range(_CLAIMS):
            shares = np.bincount(self.owners[is_open], sizes[is_open], 1)
            if shares.sum() - shares.max() <= _LEAST_SHARE_TO_CLAIM * int(sizes.sum()):
                break
            is_own = holders == shares.argmax()
            is_open[self._take(holders[is_own], targets[is_own], is_open)] = False

    def _crossings(
        self, holders: Indexes, targets: Indexes, is_open: Flags
    ) -> Iterator[tuple[Indexes, Indexes]]:
        """Yields the pointers from one holder, or its open blocks, to the blocks of another."""
        crosses = self.owners[targets] != holders
        yield holders[crosses], targets[crosses]
        sources, ends = self._graph.edges()
        for first in range(0, len(sources), _EDGES_AT_A_TIME):
            part = slice(first, first + _EDGES_AT_A_TIME)
            owners = self.owners[sources[part]]
            chosen = np.flatnonzero(owners != self.owners[ends[part]])
            chosen = chosen[is_open[sources[part][chosen]]]
            yield owners[chosen], ends[part][chosen]

    def _join_members(self, holders: Indexes, targets: Indexes, is_open: Flags) -> Indexes:
        """Nameless pointers are one variable if they are close and lead to the same blocks."""
        places = np.array([each.offset for each in self.holders], np.int64)
        if not places[holders].any():
            return holders
        pairs: set[tuple[int, int]] = set()
        for others, ends in self._crossings(holders, targets, is_open):
            owners = self.owners[ends]
            is_near = (abs(places[others] - places[owners]) <= _LARGEST_CONTAINER) & (
                places[others] > 0
            )
            keys = np.unique(others[is_near].astype(np.int64) * len(places) + owners[is_near])
            pairs.update(divmod(each, len(places)) for each in keys.tolist())
        # The last element is for the blocks that have no owner.
        joined = np.append(np.arange(len(places), dtype=np.int32), np.int32(-1))
        for first, second in sorted(map(sorted, pairs)):
            if self.holders[first].module == self.holders[second].module:
                joined[first] = joined[second] = min(joined[first], joined[second])
        while (joined[joined] != joined).any():
            joined = joined[joined]
        self.owners = joined[self.owners]
        return joined[holders]

    def _take(self, holders: Indexes, targets: Indexes, is_open: Flags) -> Flags:
        """Gives each open block that these roots lead to to the nearest, and marks those."""
        by_block = np.full(len(is_open), -1, np.int32)
        by_block[targets[::-1]] = holders[::-1]
        forest = self._graph.search(np.flatnonzero(by_block >= 0).astype(np.int32))
        owners = by_block[forest.tops()]
        is_taken = is_open & (owners >= 0)
        np.copyto(self.owners, owners, where=is_taken)
        np.copyto(self.parents, forest.parents, where=is_taken)
        by_block[forest.order] = np.arange(len(forest.order), dtype=np.int32)
        np.copyto(self.ranks, by_block, where=is_taken)
        return is_taken

"""The nodes of libstdc++'s maps, sets and lists, by the links that they start with."""

from collections.abc import Iterator

import numpy as np

from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.pattern import LOW_HALF, Batch, Match, Pattern, fits
from tracer.memory.reachability.extents import Extents, Indexes
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage

_LINKS = 4
# A node of a tree has its colour, its parent and two children, and then its value.
_LEFT, _RIGHT, _LEAST_TREE_NODE = 2, 3, 40
# A node of a list has the previous one where that of a tree has its parent.
_NEXT, _PREVIOUS = 0, 1
# The float 1.0: a hash table's usual max_load_factor.
_LOAD_FACTOR = 0x3F800000
_BLOCKS_AT_A_TIME = 2**18


class LinkedNodes(Pattern):
    """Two nodes of a list or a tree point at each other. A hash table's nodes form one chain."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        super().__init__(image, extents)
        # The block that each of a block's first words points to. Blocks count from 1.
        self._links = np.zeros((_LINKS, len(extents) + 1), np.int32)
        self._has_colour, self._is_tree, self._is_list, self._is_first, self._is_buckets = (
            self._flags() for _ in range(5)
        )

    def observe(self, batch: Batch) -> None:
        self._has_colour[batch.starts[0]] = batch.first_words & LOW_HALF <= 1
        found, (second, third) = batch.to_starts, batch.after_pointers
        members = (found.addresses - self._extents.starts[found.sources]) >> np.uint64(3)
        chosen = np.flatnonzero((members < _LINKS) & (found.sources >= 0))
        self._links[members[chosen].view(np.intp), found.sources[chosen] + 1] = (
            found.targets[chosen] + 1
        )

        # A container of one element points to it two or three times, and then counts it.
        again = np.flatnonzero(second == batch.word(found.places))
        self._is_list[found.targets[again[third[again] == 1]]] = True
        again = again[third[again] == second[again]]
        self._is_tree[found.targets[again[batch.word(found.places[again], 3) == 1]]] = True

        # A hash table has its buckets, their number, its first node, their number and the factor.
        chosen = np.flatnonzero(third & LOW_HALF == _LOAD_FACTOR)
        places = found.places[chosen[second[chosen] - np.uint64(1) < len(self._extents)]]
        self._is_first[self._extents.targets(batch.word(places))[1]] = True
        is_block, buckets = self._extents.targets(batch.word(places, -2))
        requested = batch.word(places[is_block], -1) << np.uint64(3)
        self._is_buckets[buckets[fits(requested, self._extents.sizes[buckets])]] = True

    def matches(self, graph: Graph) -> Iterator[Match]:
        links, has_colour = self._links, np.append(False, self._has_colour)
        for first in range(1, links.shape[1], _BLOCKS_AT_A_TIME):
            part = slice(first, first + _BLOCKS_AT_A_TIME)
            own = np.flatnonzero(links[_PREVIOUS, part]) + first
            other = links[_PREVIOUS, own]
            is_list = (links[_NEXT, other] == own) & (other != own)
            self._is_list[own[is_list] - 1] = self._is_list[other[is_list] - 1] = True
            is_tree = (links[_LEFT, other] == own) | (links[_RIGHT, other] == own)
            is_tree &= has_colour[own] & has_colour[other]
            self._is_tree[own[is_tree] - 1] = self._is_tree[other[is_tree] - 1] = True
        yield BlockType(TypeKind.LIST_NODE), self._is_list
        is_large = self._extents.sizes >= _LEAST_TREE_NODE
        yield BlockType(TypeKind.TREE_NODE), self._is_tree & self._has_colour & is_large
        if self._is_first.any():
            yield BlockType(TypeKind.HASH_NODE), self._chains(links[_NEXT, 1:])
            yield BlockType(TypeKind.HASH_BUCKETS), self._is_buckets

    def _chains(self, following: Indexes) -> Indexes:
        sources = np.flatnonzero(following).astype(np.int32)
        chains = Graph.of_edges(len(following), sources, following[sources] - 1)
        return chains.search(np.flatnonzero(self._is_first).astype(np.int32)).order

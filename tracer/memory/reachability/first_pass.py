"""One pass over a process's memory, which links all its blocks."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.arrays import Span, Words, index_in
from tracer.memory.glibc.chunks import Chunks
from tracer.memory.reachability.graph import Graph, Roots, TooManyPointers
from tracer.memory.reachability.nodes import Nodes, Recorded
from tracer.memory.reachability.roots import Place
from tracer.process.image.memory import Memory

# Is given each batch of pages, as it is read.
Observer = Callable[[Words, Words], None]


@dataclass(frozen=True)
class Links:
    """The blocks of a process and the pointers between them, as one pass found them."""

    nodes: Nodes
    graph: Graph
    # The pointers that are likely to be chance.
    weak: Graph
    chunks: Chunks

    def after_second_walk(self, chunks: Chunks) -> Links:
        """Corrects the links by a second walk of the chunks.

        Only what is free after the pass held nothing live. A chunk that changed was not lost.
        """
        extents, others = self.nodes.extents, np.flatnonzero(~self.nodes.is_recorded)
        index, is_same = index_in(chunks.starts, extents.starts[others])
        is_same[is_same] = chunks.sizes[index[is_same]] == extents.usable[others[is_same]]
        self.graph.keep(others[~is_same].astype(np.int32), Place.REGISTER)
        is_complete = chunks.is_complete and self.chunks.is_complete
        return replace(self, chunks=replace(chunks, is_complete=is_complete))

    def take_roots(self, spans: Sequence[Span] | Words) -> Roots:
        sure, weak = self.graph.take_roots(spans), self.weak.take_roots(spans)
        return np.concatenate((sure[0], weak[0])), np.concatenate((sure[1], weak[1]))


def link_blocks(memory: Memory, recorded: Recorded, chunks: Chunks, observe: Observer) -> Links:
    """Finds every pointer to a block, in one pass over the memory.

    If all blocks have too many pointers, those that were not recorded count as roots.
    """
    if len(chunks.starts):
        with contextlib.suppress(TooManyPointers):
            return _link(memory, recorded, chunks, observe)
        chunks = replace(
            chunks, starts=chunks.starts[:0], sizes=chunks.sizes[:0], is_complete=False
        )
    return _link(memory, recorded, chunks, observe)


def _link(memory: Memory, recorded: Recorded, chunks: Chunks, observe: Observer) -> Links:
    nodes = Nodes.of(recorded, chunks)
    links = Links(nodes, Graph(len(nodes.extents)), Graph(len(nodes.extents)), chunks)
    for pages, rows in memory.batches() if nodes.is_node.any() else ():
        if (found := nodes.extents.pointers_in(pages, rows)).is_weak.any():
            links.weak.add(*found.where(found.is_weak).columns)
            found = found.where(~found.is_weak)
        links.graph.add(*found.columns)
        observe(pages, rows)
    return links

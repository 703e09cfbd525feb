"""One pass over a process's memory, which links all its blocks."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from tracer.arrays import Span, Words, inside
from tracer.memory.glibc.chunks import Chunks
from tracer.memory.reachability.extents import Extents, Pointers
from tracer.memory.reachability.graph import Graph, Roots, TooManyPointers
from tracer.memory.reachability.nodes import Nodes, Recorded, marks_in
from tracer.memory.reachability.roots import Place, dead_stack_spans
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, Memory

_THREADS, _BATCHES_AHEAD = 2, 3
# Is given each batch of pages as it is read, with the pointers in it.
Observer = Callable[[Words, Words, Pointers], None]


@dataclass(frozen=True)
class Links:
    """The blocks of a process and the pointers between them, as one pass found them."""

    nodes: Nodes
    graph: Graph
    # The pointers that are likely to be chance.
    weak: Graph
    # The spans that hold only stale pointers, and whether every chunk was found.
    stale: Words
    is_complete: bool

    def after_second_walk(self, chunks: Chunks) -> Links:
        """Corrects the links by a second walk of the chunks.

        Only what is free after the pass held nothing live. A chunk that changed was not lost.
        """
        extents = self.nodes.extents
        has_changed = ~chunks.has_same(extents.starts, extents.usable)
        has_changed &= ~self.nodes.is_recorded
        self.graph.keep(np.flatnonzero(has_changed).astype(np.int32), Place.CHANGING)
        return replace(
            self, stale=chunks.stale, is_complete=chunks.is_complete and self.is_complete
        )

    def drop_stale_roots(self, image: ProcessImage) -> Roots:
        """Removes the roots in free chunks and below the stack pointers. Returns the latter."""
        self.take_roots(self.stale)
        return self.take_roots(dead_stack_spans(image))

    def roots_in(self, copy: Memory | None) -> Roots:
        """Returns the sure pointers in some memory that is no block and is not stale."""
        graph = Graph(len(self.nodes.extents))
        for batch in copy.batches() if copy and len(self.nodes.extents) else ():
            found = self.nodes.extents.pointers_in(*batch)
            found = found.where(~found.is_weak & ~inside(found.addresses, self.stale))
            graph.add_roots(found.addresses, found.targets)
        return graph.roots()

    def take_roots(self, spans: Sequence[Span] | Words) -> Roots:
        sure, weak = self.graph.take_roots(spans), self.weak.take_roots(spans)
        return np.concatenate((sure[0], weak[0])), np.concatenate((sure[1], weak[1]))


def link_blocks(
    recorded: Recorded, chunks: Chunks, link: Callable[[Nodes, Chunks], Links]
) -> Links:
    """Has `link` find every pointer to a block.

    If all blocks have too many pointers, those that were not recorded count as roots.
    """
    if len(chunks.starts):
        with contextlib.suppress(TooManyPointers):
            return link(Nodes.of(recorded, chunks), chunks)
        chunks = replace(
            chunks, starts=chunks.starts[:0], sizes=chunks.sizes[:0], is_complete=False
        )
    return link(Nodes.of(recorded, chunks), chunks)


def link_nodes(memory: Memory, nodes: Nodes, chunks: Chunks, observe: Observer) -> Links:
    graph, weak, done = Graph(len(nodes.extents)), Graph(len(nodes.extents)), 0
    for pages, rows, found in _with_pointers(memory, nodes.extents) if len(nodes.extents) else ():
        observe(pages, rows, found)
        if nodes.marks is not None:
            blocks, marks = marks_in(nodes.extents, pages, rows)
            nodes.marks[blocks] = marks
        # A batch may repeat the last page of the one before.
        is_new = found.addresses + np.uint64(8) > done
        for each, chosen in ((graph, is_new & ~found.is_weak), (weak, is_new & found.is_weak)):
            each.add(found.addresses[chosen], found.sources[chosen], found.targets[chosen])
        done = int(pages[-1]) + PAGE
    return Links(nodes, graph, weak, chunks.stale, chunks.is_complete)


def _with_pointers(memory: Memory, extents: Extents) -> Iterator[tuple[Words, Words, Pointers]]:
    """Yields each batch with its pointers. Other threads search the next few meanwhile."""

    def search(pages: Words, rows: Words) -> tuple[Words, Words, Pointers]:
        return pages, rows, extents.pointers_in(pages, rows)

    pending: deque[Future[tuple[Words, Words, Pointers]]] = deque()
    with ThreadPoolExecutor(_THREADS) as threads:
        for pages, rows in memory.batches():
            pending.append(threads.submit(search, pages, rows.copy()))
            if len(pending) > _BATCHES_AHEAD:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)

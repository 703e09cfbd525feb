"""The blocks that no pointer in memory leads to, and the other places that may still hold one."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracer.arrays import Flags, Records, Words, index_in
from tracer.memory.glibc.headers import with_stale_headers
from tracer.memory.reachability.extents import Pointers
from tracer.memory.reachability.first_pass import Links
from tracer.memory.reachability.graph import Roots, renumbered
from tracer.memory.reachability.nodes import marks_in
from tracer.memory.reachability.roots import Place
from tracer.process.image.image import ThreadState
from tracer.process.image.memory import PAGE

_CHUNK_HEADER = np.uint64(16)


class Unreached:
    """The blocks that may be lost. Each further root that is found makes them fewer."""

    def __init__(
        self, links: Links, held_by: Words, take_held: Callable[[], Iterable[tuple[Place, bytes]]]
    ) -> None:
        """`take_held` gives what has been found outside the image since its last call."""
        # Which of all the nodes they are.
        self.chosen: Flags = held_by == 0
        self.extents = links.nodes.extents.where(self.chosen)
        self.is_judged = links.nodes.is_judged[self.chosen]
        # The judged blocks whose frees no probe sees.
        self.is_walked = self.is_judged & ~links.nodes.is_recorded[self.chosen]
        self.graph = links.graph.among(self.chosen)
        self._marks = None if links.nodes.marks is None else links.nodes.marks[self.chosen]
        self._take_held = take_held
        # The size of the graph when it was last searched, and the result.
        self._counted = -1, 0

    def count_lost(self) -> int:
        """Counts the judged blocks that nothing leads to."""
        for place, content in self._take_held():
            self.keep_by(place, content)
        if self._counted[0] != len(self.graph):
            self._counted = len(self.graph), int((self.graph.reach()[self.is_judged] == 0).sum())
        return self._counted[1]

    def among(self, roots: Roots) -> Roots:
        addresses, targets = roots
        is_ours = self.chosen[targets]
        return addresses[is_ours], renumbered(self.chosen)[targets[is_ours]]

    def keep_by(self, place: Place, content: bytes) -> None:
        self.graph.keep(self.extents.targets_in(content), place)

    def add_pages(self, pages: Words, rows: Words) -> None:
        self.graph.add(*self.extents.pointers_in(pages, rows).columns)

    def keep_by_registers(self, threads: Sequence[ThreadState]) -> None:
        """Takes the registers' values as roots.

        Inside malloc or realloc, a thread may know its new block only by the header.
        """
        values = np.concatenate([np.zeros(0, np.uint64), *(each.values for each in threads)])
        self.graph.keep(self.extents.targets(values)[1], Place.REGISTER)
        by_header = self.extents.targets(values + _CHUNK_HEADER)[1]
        self.graph.keep(by_header[~self.is_judged[by_header]], Place.REGISTER)
        for each in threads:
            if not each.is_in_call:
                self.keep_walked(
                    self.extents.targets(each.values + _CHUNK_HEADER)[1], Place.REGISTER
                )

    def keep_walked(self, blocks: Records, place: Place) -> None:
        """Keeps those of the blocks whose frees no probe sees."""
        self.graph.keep(blocks[self.is_walked[blocks]].astype(np.int32), place)

    def pointers_in_changed(self, pages: Words, rows: Words, changed: Flags) -> Pointers:
        """Returns the pointers on the pages that have changed.

        A block whose frees are not seen may have been freed and reused there. It counts as kept.
        """
        if self._marks is not None:
            blocks, marks = marks_in(self.extents, pages, rows)
            stale = with_stale_headers(self.extents.starts, self.extents.usable, pages, rows)
            self.keep_walked(stale, Place.CHANGING)
            self.keep_walked(blocks[marks != self._marks[blocks]], Place.CHANGING)
        # A pointer may lie across two pages.
        is_near = np.convolve(changed, np.ones(3))[1:-1] > 0
        found = self.extents.pointers_in(pages[is_near], rows[is_near])
        ends = (found.addresses + np.uint64(at) & ~np.uint64(PAGE - 1) for at in (0, 7))
        found = found.where(np.logical_or(*(index_in(pages[changed], end)[1] for end in ends)))
        found.sources[~self.is_judged[found.sources]] = -1
        return found


def find_roots(
    links: Links,
    threads: Sequence[ThreadState],
    take_held: Callable[[], Iterable[tuple[Place, bytes]]] = tuple,
    search_further: Callable[[Unreached], None] = lambda unreached: None,
) -> tuple[Words, bool]:
    """Returns a root that leads to each block, or 0; and whether a weak pointer alone keeps one."""
    nodes, held_by = links.nodes, links.graph.reach()
    is_open = (held_by == 0) & nodes.is_judged
    is_negligible = nodes.extents.sizes[is_open].sum() <= nodes.negligible_bytes
    if is_negligible and not nodes.is_recorded[is_open].any():
        held_by[is_open] = Place.CHANGING
        return held_by, False
    unreached = Unreached(links, held_by, take_held)
    unreached.keep_by_registers(threads)
    without_weak = unreached.count_lost()
    unreached.graph.add_among(links.weak, unreached.chosen, held_by)
    has_weak = unreached.count_lost() < without_weak
    search_further(unreached)
    held_by[unreached.chosen] = unreached.graph.reach()
    return held_by, has_weak

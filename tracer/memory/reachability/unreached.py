"""The blocks that no pointer in memory leads to, and the other places that may still hold one."""

from collections.abc import Callable, Iterable

import numpy as np

from tracer.arrays import Flags, Words, index_in
from tracer.memory.reachability.extents import Pointers
from tracer.memory.reachability.first_pass import Links
from tracer.memory.reachability.graph import Roots, renumbered
from tracer.memory.reachability.roots import Place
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
        self.is_recorded = links.nodes.is_recorded[self.chosen]
        self.graph = links.graph.among(self.chosen)
        self._take_held = take_held
        # The size of the graph when it was last searched, and the result.
        self._counted = -1, 0

    def count_lost(self) -> int:
        """Counts the recorded blocks that nothing leads to."""
        for place, content in self._take_held():
            self.keep_by(place, content)
        if self._counted[0] != len(self.graph):
            self._counted = len(self.graph), int((self.graph.reach()[self.is_recorded] == 0).sum())
        return self._counted[1]

    def among(self, roots: Roots) -> Roots:
        addresses, targets = roots
        is_ours = self.chosen[targets]
        return addresses[is_ours], renumbered(self.chosen)[targets[is_ours]]

    def keep_by(self, place: Place, content: bytes) -> None:
        self.graph.keep(self.extents.targets_in(content), place)

    def add_pages(self, pages: Words, rows: Words) -> None:
        self.graph.add(*self.extents.pointers_in(pages, rows).columns)

    def keep_by_registers(self, values: Words) -> None:
        """Takes the registers' values as roots.

        Inside realloc, a thread may know its new block only by the header.
        """
        self.graph.keep(self.extents.targets(values)[1], Place.REGISTER)
        by_header = self.extents.targets(values + _CHUNK_HEADER)[1]
        self.graph.keep(by_header[~self.is_recorded[by_header]], Place.REGISTER)

    def pointers_in_changed(self, pages: Words, rows: Words, changed: Flags) -> Pointers:
        """A block that was not recorded may have been freed and reused there. It is a root."""
        # A pointer may lie across two pages.
        is_near = np.convolve(changed, np.ones(3))[1:-1] > 0
        found = self.extents.pointers_in(pages[is_near], rows[is_near])
        ends = (found.addresses + np.uint64(at) & ~np.uint64(PAGE - 1) for at in (0, 7))
        found = found.where(np.logical_or(*(index_in(pages[changed], end)[1] for end in ends)))
        found.sources[~self.is_recorded[found.sources]] = -1
        return found

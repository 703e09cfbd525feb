"""What a pattern gets to see, and what it gives back."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Flags, Words, inside
from tracer.capture.model.block_types import BlockType
from tracer.memory.glibc.chunks import MAPPED_HEADER, is_mapped
from tracer.memory.reachability.extents import Extents, Indexes, Pointers
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, places_in

Places = NDArray[np.intp]
# A type, and the blocks that have it: as indexes, or as a flag for each block.
Match = tuple[BlockType, Indexes | Places | Flags]
LOW_HALF = np.uint64(2**32 - 1)


def fits(requested: Words, sizes: Words) -> Flags:
    """Whether malloc may give blocks of these sizes for those requests."""
    return np.asarray(sizes - requested < np.where(is_mapped(sizes), PAGE + 32, 40))


@dataclass(frozen=True)
class Batch:
    """Some pages, with the blocks that start on them and the pointers that lie on them."""

    extents: Extents
    pages: Words
    words: Words
    found: Pointers
    # Where a pointer that is in no block lies in a free chunk.
    walked: Words

    def word(self, places: Places, later: int = 0) -> Words:
        """Returns a word after each place. The next batch has another look at the last few."""
        return self.words.take(places + later, mode="clip")

    @functools.cached_property
    def starts(self) -> tuple[Places, Places]:
        """The blocks that start here, and the place of each one's first word."""
        blocks, places = places_in(self.pages, self.extents.starts)
        return blocks, places + is_mapped(self.extents.sizes[blocks]) * (MAPPED_HEADER // 8)

    @functools.cached_property
    def first_words(self) -> Words:
        return self.word(self.starts[1])

    @functools.cached_property
    def to_starts(self) -> Pointers:
        """The aligned pointers to the start of a block, with their places in words."""
        found = self.found
        is_start = found.offsets == 0
        near = np.flatnonzero(found.offsets == MAPPED_HEADER)
        is_start[near] = is_mapped(self.extents.sizes[found.targets[near]])
        is_start &= found.places & 7 == 0
        outside = np.flatnonzero(found.sources < 0)
        is_start[outside] &= ~inside(found.addresses[outside], self.walked)
        chosen = found.where(is_start)
        return replace(chosen, places=chosen.places >> 3)

    @functools.cached_property
    def after_pointers(self) -> tuple[Words, Words]:
        """The two words after each of `to_starts`."""
        return self.word(self.to_starts.places, 1), self.word(self.to_starts.places, 2)


class Pattern(abc.ABC):
    """Watches the pass over a process's memory, and then names the blocks that it knows."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        self._image = image
        self._extents = extents

    @abc.abstractmethod
    def observe(self, batch: Batch) -> None: ...

    @abc.abstractmethod
    def matches(self, graph: Graph) -> Iterator[Match]:
        """A later match overrules an earlier one. A class has its mangled name."""

    def _flags(self) -> Flags:
        return np.zeros(len(self._extents), bool)

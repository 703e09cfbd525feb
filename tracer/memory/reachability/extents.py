"""Finds what points into some blocks: at any alignment, and with any tag in the top bits."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Flags, Words
from tracer.process.image.memory import PAGE

Indexes = NDArray[np.int32]
_ADDRESS = np.uint64(2**ADDRESS_BITS - 1)
_MAX_CLUSTERS, _LEAST_GAP = 4, 2**33
# In a heap below this, as of a program that is not position independent, small numbers look like
# pointers if they are read a byte too early.
_LOW = 2**32
_HEADER_BYTES = 32


@dataclass(frozen=True)
class Pointers:
    """Pointers that were found, as columns: where each lies, and the blocks that it links."""

    addresses: Words
    # The block that each lies in, or -1, and the block that it points to.
    sources: Indexes
    targets: Indexes
    # Whether it is likely to be chance: much random data has a few tagged or unaligned ones,
    # and a loop leaves a pointer to the end of its block behind.
    is_weak: Flags
    # How many bytes into its batch each lies, and how far into its target it points.
    places: NDArray[np.intp]
    offsets: Words

    def where(self, chosen: Flags) -> Pointers:
        return Pointers(*(column[chosen] for column in vars(self).values()))

    @property
    def columns(self) -> tuple[Words, Indexes, Indexes]:
        return self.addresses, self.sources, self.targets


@dataclass(frozen=True)
class Extents:
    """Blocks in the order of their addresses, none inside another."""

    starts: Words
    # A pointer refers to a block up to its `sizes`. The block's own words go on to `usable`.
    sizes: Words
    usable: Words
    # Whether a pointer to its very end counts. talloc hands out such a pointer for each context,
    # which is a header with no data. Only under glibc is that not the start of the next block.
    may_be_header: Flags

    def __len__(self) -> int:
        return len(self.starts)

    def where(self, chosen: Flags) -> Extents:
        return Extents(
            self.starts[chosen], self.sizes[chosen], self.usable[chosen], self.may_be_header[chosen]
        )

    def targets(self, values: Words, *, with_ends: bool = False) -> tuple[Flags, Indexes]:
        """Which values point into a block, and those blocks."""
        values = values & _ADDRESS
        index = self.starts.searchsorted(values, "right") - 1
        hit = values - self.starts[index] < (self._reaches if with_ends else self.sizes)[index]
        return hit, index[hit].astype(np.int32)

    def targets_in(self, content: bytes) -> Indexes:
        return self._find(np.frombuffer(content + bytes(8), np.uint8))[1]

    def pointers_in(self, pages: Words, rows: Words) -> Pointers:
        places, targets, offsets, is_weak = self._find(rows.reshape(-1).view(np.uint8))
        addresses = pages[places // PAGE] + (places % PAGE).astype(np.uint64)
        # The blocks on these pages are few, and so quicker to search than all.
        bounds = np.array([pages[0], pages[-1] + PAGE], np.uint64)
        first, last = self.starts.searchsorted(bounds, "right")
        index = self.starts[first:last].searchsorted(addresses, "right") + (first - 1)
        sources = np.where(addresses - self.starts[index] < self.usable[index], index, -1)
        # An unwritten block still starts with the links of a free list. Those point at the header
        # of a chunk, which is the last word of the block before it.
        is_link = (sources >= 0) & (addresses - self.starts[index] < _HEADER_BYTES)
        is_weak |= (
            is_link
            & (offsets + np.uint64(8) == self.usable[targets])
            & (offsets & 15 == 0)
            & (offsets > 0)
        )
        return Pointers(addresses, sources.astype(np.int32), targets, is_weak, places, offsets)

    def _find(self, data: NDArray[np.uint8]) -> tuple[NDArray[np.intp], Indexes, Words, Flags]:
        """Where each pointer is in the data, its target, where in that, and whether it is weak."""
        places = np.concatenate([_near(data, *each) for each in self._clusters.items()])
        values = np.ndarray(len(data) - 7, np.uint64, data, strides=1)[places]
        hit, targets = self.targets(values, with_ends=True)
        if len(targets) < len(hit):
            places, values = places[hit], values[hit]
        is_unaligned, is_tagged = places & 7 != 0, values > _ADDRESS
        values &= _ADDRESS
        offsets = values - self.starts[targets]
        is_end = offsets == self.sizes[targets]
        if not (is_weak := is_unaligned | is_tagged).any():
            return places, targets, offsets, is_end
        is_weak &= offsets >= _HEADER_BYTES
        is_low = values < _LOW
        is_chance = is_unaligned & (
            is_tagged & (is_weak | is_low) | is_weak & is_low & (values % 256 == 0)
        )
        is_weak |= is_end
        return places[~is_chance], targets[~is_chance], offsets[~is_chance], is_weak[~is_chance]

    @functools.cached_property
    def _reaches(self) -> Words:
        return self.sizes + self.may_be_header

    @functools.cached_property
    def _clusters(self) -> dict[int, list[tuple[int, int]]]:
        """The few ranges that hold all the blocks, by how many top bytes tell them from zeros."""
        gaps = np.diff(self.starts)
        wide = np.flatnonzero(gaps > _LEAST_GAP)
        cuts = np.sort(wide[np.argsort(gaps[wide])[1 - _MAX_CLUSTERS :]]).tolist()
        clusters: dict[int, list[tuple[int, int]]] = {}
        for first, last in zip([0, *(at + 1 for at in cuts)], [*cuts, -1], strict=True):
            start, end = int(self.starts[first]), int(self.starts[last] + self._reaches[last])
            clusters.setdefault(4 if start < 2**40 else 2, []).append((start, end))
        return clusters


def _near(data: NDArray[np.uint8], width: int, ranges: list[tuple[int, int]]) -> NDArray[np.intp]:
    """The offsets at which the top `width` bytes of an address would put it in a range."""
    skipped, found = 6 - width, []
    for shift in range(width):
        count = (len(data) - 8 - shift) // width + 1
        # A copy is aligned, which numpy needs to be quick.
        tops = data[shift + skipped :][: count * width].copy().view(f"u{width}")
        tops &= int(_ADDRESS) >> 8 * skipped
        is_near = np.zeros(count, bool)
        for start, end in ranges:
            least, most = start >> 8 * skipped, (end - 1) >> 8 * skipped
            is_near |= tops == least if least == most else tops - least <= most - least
        found.append(np.flatnonzero(is_near) * width + shift)
    return np.concatenate(found)

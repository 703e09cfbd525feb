"""The nodes of a scan: the recorded blocks, and every other block that glibc has handed out."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.turnover import usable_sizes
from tracer.arrays import Flags, Words, index_in
from tracer.memory.glibc.chunks import Chunks
from tracer.memory.reachability.extents import Extents
from tracer.process.image.memory import places_in

# Blocks are aligned to this, so the bits below it may hold a tag.
_ALIGNMENT = 16
_LARGEST_HEADER = 128
# Most programs lose a little as they start. To make sure of that is not worth a pause.
_NEGLIGIBLE_BYTES = 2**18
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)

Marks = NDArray[np.uint32]


@dataclass(frozen=True)
class Recorded:
    """The blocks that the probes saw, in order."""

    starts: Words
    sizes: Words
    from_glibc: Flags
    # Those that are too new, or that the allocator has back though no free of them was seen.
    left_out: Flags
    # Where the blocks were that glibc had handed out at the start of the trace, in order.
    older: Words


@dataclass(frozen=True)
class Nodes:
    """The blocks of a scan, in the order of their addresses."""

    extents: Extents
    # For each node: whether the probes saw it, and whether the scan must tell if it is lost.
    is_recorded: Flags
    is_judged: Flags
    # For each recorded block: whether it is a node.
    is_node: Flags
    # To see a free with no probe: a hash of each block's first words, which a free overwrites.
    marks: Marks | None = None
    # Blocks that were not recorded count as kept if no more than this has no pointer.
    negligible_bytes: int = 0

    @classmethod
    def of_chunks(cls, chunks: Chunks) -> Nodes:
        """Has every block in use judged."""
        sizes, every = chunks.sizes, np.ones(len(chunks.sizes), bool)
        extents = Extents(chunks.starts, sizes, sizes, sizes <= _LARGEST_HEADER)
        return cls(extents, ~every, every, every[:0], np.zeros(len(sizes), np.uint32))

    @classmethod
    def of(cls, blocks: Recorded, chunks: Chunks) -> Nodes:
        """A pool's arena holds other blocks. It is no node, so it counts as a root and as kept."""
        is_node = ~blocks.left_out
        starts, sizes = blocks.starts[is_node], blocks.sizes[is_node]
        from_glibc, room = blocks.from_glibc[is_node], np.diff(starts, append=np.uint64(2**63))
        is_node[~blocks.left_out] = is_plain = sizes <= room
        recorded = Extents(
            starts,
            np.maximum(sizes, np.minimum(room, _ALIGNMENT)),
            np.where(from_glibc, usable_sizes(sizes), sizes),
            from_glibc & (sizes <= _LARGEST_HEADER) & (sizes % 8 == 0),
        ).where(is_plain)

        # The last recorded block that starts before a chunk's end is the one that may be in it.
        last = starts.searchsorted(chunks.starts + chunks.sizes)
        reached = np.append(np.uint64(0), np.maximum.accumulate(starts + np.maximum(sizes, 1)))
        is_other = reached[last] <= chunks.starts
        others, usable = chunks.starts[is_other], chunks.sizes[is_other]
        at = recorded.starts.searchsorted(others)
        extents = Extents(
            np.insert(recorded.starts, at, others),
            np.insert(recorded.sizes, at, usable),
            np.insert(recorded.usable, at, usable),
            np.insert(recorded.may_be_header, at, usable <= _LARGEST_HEADER),
        )
        is_recorded = np.insert(np.ones(len(recorded), bool), at, False)
        is_old = index_in(blocks.older, others)[1]
        is_judged = np.insert(np.ones(len(recorded), bool), at, is_old)
        marks = np.zeros(len(extents), np.uint32) if is_old.any() else None
        return cls(extents, is_recorded, is_judged, is_node, marks, _NEGLIGIBLE_BYTES)

    def as_chunks(self) -> Extents:
        """Returns the extents as a walk of the heap gives them, which is how types are told."""
        extents = self.extents
        if not self.is_recorded.any():
            return extents
        sizes = np.where(self.is_recorded, usable_sizes(extents.sizes), extents.sizes)
        return replace(extents, sizes=sizes, usable=sizes)


def marks_in(extents: Extents, pages: Words, rows: Words) -> tuple[NDArray[np.intp], Marks]:
    """Returns the blocks that start on these pages, and the hash of each one's first two words."""
    blocks, places = places_in(pages, extents.starts)
    words = rows.reshape(-1)
    mixed = words[places] * _MIXERS[0] + words[places + 1] * _MIXERS[1]
    return blocks, (mixed >> np.uint64(32)).astype(np.uint32)

"""Which fault brought in each page that is new and still in memory."""

import numpy as np

from tracer.heap.tables import Blocks
from tracer.target.mappings import read_mappings
from tracer.target.memory import PAGE, Words, open_pagemap, pages_in_use
from tracer.target.process import Process

_HUGE_PAGE = 2**21
# One fault on a file maps the cached pages around it, by default within this much.
_FAULT_AROUND = 2**16


def resident_pages(process: Process, *, own: bool = False) -> Words:
    mappings = [
        each
        for each in read_mappings(process)
        if not each.permissions.startswith("---") and not each.path.startswith("[v")
    ]
    with open_pagemap(process) as pagemap:
        parts = [
            part
            for each in mappings
            for part in pages_in_use(pagemap, each.start, each.end, own=own)
        ]
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def attributed_pages(process: Process, faults: Blocks, at_start: Words) -> Blocks:
    """A fault's size is 0 if it only read."""
    now = resident_pages(process)
    new = now[~_among(now, at_start)]
    if not len(faults) or not len(new):
        return faults.where(np.zeros(len(faults), bool))

    after = np.minimum(faults.address.searchsorted(new), len(faults) - 1)
    before = np.maximum(after - 1, 0)
    frames, counts = np.unique(now // _HUGE_PAGE, return_counts=True)
    is_full = counts[frames.searchsorted(new // _HUGE_PAGE)] == _HUGE_PAGE // PAGE
    reach = np.where(is_full, _HUGE_PAGE, _FAULT_AROUND).astype(np.uint64)
    is_near_after = faults.address[after] // reach == new // reach
    cause = np.where(is_near_after, after, before)
    is_caused = faults.address[cause] // reach == new // reach
    # To read anonymous memory that was never written maps the shared page of zeros.
    is_caused &= (faults.size[cause] > 0) | ~_among(new, resident_pages(process, own=True))
    cause = cause[is_caused]
    return Blocks(
        new[is_caused],
        np.full(len(cause), PAGE, np.uint64),
        faults.time[cause],
        faults.origin[cause],
    )


def _among(pages: Words, ordered: Words) -> np.typing.NDArray[np.bool_]:
    if not len(ordered):
        return np.zeros(len(pages), bool)
    return np.asarray(ordered.take(ordered.searchsorted(pages), mode="clip") == pages)

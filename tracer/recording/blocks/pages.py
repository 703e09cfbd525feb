"""Which fault brought in each page that is new and still in memory."""

import time
from dataclasses import dataclass

import numpy as np

from tracer.analysis.reading import Blocks
from tracer.arrays import Flags, Words, index_in
from tracer.process.image.memory import PAGE
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.pages import PageMap
from tracer.process.proc.process import Process

_HUGE_PAGE = 2**21
# One fault on a file maps the cached pages around it, by default within this much.
_FAULT_AROUND = 2**16
_NO_PAGES = np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Residency:
    """The pages that a process had in memory or swap, and those of them that were no file's."""

    # On the kernel's clock, in nanoseconds.
    time: int
    pages: Words
    own: Words

    @classmethod
    def read(cls, process: Process) -> Residency:
        now = time.monotonic_ns()
        mappings = [
            each
            for each in read_mappings(process)
            if not each.permissions.startswith("---") and not each.path.startswith("[v")
        ]
        with PageMap(process) as pagemap:
            found = (
                [part for m in mappings for part in pagemap.in_use(m.start, m.end, own=own)]
                for own in (False, True)
            )
            return cls(now, *(np.concatenate([_NO_PAGES, *parts]) for parts in found))

    def with_later(self, faults: Blocks) -> Residency:
        """Adds the pages that were written to since, for a process that can no longer be asked."""
        written = faults.address[(faults.time > self.time) & (faults.size > 0)]
        return Residency(self.time, np.union1d(self.pages, written), self.own)


NOTHING_RESIDENT = Residency(0, _NO_PAGES, _NO_PAGES)


def attributed_pages(faults: Blocks, at_start: Words, residency: Residency) -> Blocks:
    """A fault's size is 0 if it only read."""
    now = residency.pages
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
    is_caused &= (faults.size[cause] > 0) | ~_among(new, residency.own)
    cause = cause[is_caused]
    return Blocks(
        new[is_caused],
        np.full(len(cause), PAGE, np.uint64),
        faults.time[cause],
        faults.origin[cause],
    )


def _among(pages: Words, ordered: Words) -> Flags:
    return index_in(ordered, pages)[1]

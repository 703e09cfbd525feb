"""The anonymous mappings that a process has made, less the parts that it has unmapped."""

import bisect
import mmap
from dataclasses import replace
from typing import Any

from tracer.abi import const
from tracer.analysis.reading import Range


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Ranges:
    """Address ranges that do not overlap, each with the stack that mapped it."""

    def __init__(self) -> None:
        # In order, and apart.
        self.all: list[Range] = []

    def apply(self, event: Any) -> None:
        """Takes a struct range_event."""
        old_end = event.old_start + _whole_pages(event.old_size)
        # Another thread may have mapped the freed addresses before this call returned.
        removed = self._remove(event.old_start, old_end, before=event.called_at)
        origin, time = event.origin, event.returned_at
        if event.shape == const.SHAPE_REMAP and removed:
            origin = removed[0].origin
        if event.size:
            end = event.start + _whole_pages(event.size)
            self._remove(event.start, end, before=2**64)
            if origin:
                bisect.insort(
                    self.all, Range(event.start, end, origin, time), key=lambda r: r.start
                )

    def _remove(self, start: int, end: int, before: int) -> list[Range]:
        first = bisect.bisect_right(self.all, start, key=lambda each: each.end)
        last = (
            bisect.bisect_left(self.all, end, key=lambda each: each.start) if end > start else first
        )
        kept, removed = [], []
        for each in self.all[first:last]:
            if each.time > before:
                kept.append(each)
                continue
            removed.append(each)
            if each.start < start:
                kept.append(replace(each, end=start))
            if each.end > end:
                kept.append(replace(each, start=end))
        self.all[first:last] = kept
        return removed

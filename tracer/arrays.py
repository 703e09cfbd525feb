"""The numpy arrays that memtrace passes around, and searches in sorted ones."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Span = tuple[int, int]
Records = NDArray[Any]


def inside(addresses: Words, spans: Sequence[Span] | Words) -> Flags:
    if not len(spans):
        return np.zeros(len(addresses), bool)
    rows = np.asarray(spans, np.uint64)
    starts, ends = rows[np.argsort(rows[:, 0], kind="stable")].T
    index = starts.searchsorted(addresses, "right") - 1
    return np.asarray((index >= 0) & (addresses < np.maximum.accumulate(ends)[index]))


def index_in(ordered: Words, values: Words) -> tuple[NDArray[np.intp], Flags]:
    """Where each value is, and whether it is there at all."""
    if not len(ordered):
        return np.zeros(len(values), np.intp), np.zeros(len(values), bool)
    index = np.minimum(ordered.searchsorted(values), len(ordered) - 1)
    return index, ordered[index] == values


def bytes_on(pages: Words, starts: Words, ends: Words) -> NDArray[np.int64]:
    """Returns how many bytes of each span lie on these pages."""

    def below(addresses: Words) -> NDArray[np.int64]:
        within = addresses & np.uint64(mmap.PAGESIZE - 1)
        index = pages.searchsorted(addresses - within)
        is_there = pages.take(index, mode="clip") == addresses - within
        return np.asarray(index * mmap.PAGESIZE + within.view(np.int64) * is_there)

    return below(ends) - below(starts) if len(pages) else np.zeros(len(starts), np.int64)

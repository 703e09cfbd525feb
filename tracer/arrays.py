"""The numpy arrays that memtrace passes around, and searches in sorted ones."""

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

"""Sorts blocks by the stack that allocated them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracer.analysis.reading import OriginSizes, Reading, Sample
from tracer.arrays import Records, index_in

# What is usual in a group is told from a sample of about this many blocks of all groups.
_SAMPLED_BLOCKS = 2**18

# Members of Holder by their names, each with a value for every group.
Columns = dict[str, Sequence[Any]]


class Grouping:
    """Some origins, merged by stack: a walk that was finished later has an id of its own."""

    def __init__(self, reading: Reading, origins: Records, empty: Records | None = None) -> None:
        """`empty` are more origins, which get groups too although they have no items."""
        # Neighbouring blocks mostly share their origin, so only the first of each run is sorted.
        starts = np.flatnonzero(np.diff(origins, prepend=~origins[:1]))
        firsts = origins[starts] if empty is None else np.append(origins[starts], empty)
        self._keys, inverse = np.unique(firsts, return_inverse=True)
        inverse = inverse[: len(starts)]
        described = reading.describe(self._keys)
        numbers: dict[tuple[int, str | None], int] = {}
        self._group_of_key = np.array(
            [numbers.setdefault((id(stack), name), len(numbers)) for stack, name in described],
            np.int64,
        )
        self.of_item = self._group_of_key[inverse].repeat(np.diff(starts, append=len(origins)))
        self.groups = list({(id(stack), name): (stack, name) for stack, name in described}.values())

    def sums(self, values: Records) -> list[int]:
        """Returns the sum of each group's values. Whole numbers add up exactly, as far as 2**53."""
        return list(
            map(round, np.bincount(self.of_item, values.astype(float), len(self.groups)).tolist())
        )

    def series(self, samples: Sequence[Sample]) -> Records:
        """Returns a row for each group, with its size in each sample."""
        sizes = np.zeros((len(self.groups), len(samples)), np.int64)
        for column, sample in enumerate(samples):
            index, found = index_in(sample.origins, self._keys)
            np.add.at(sizes[:, column], self._group_of_key[found], sample.sizes[index[found]])
        # A block is out of the table for a moment while it is resized. A sample may fall into that.
        around = np.minimum(sizes[:, :-2], sizes[:, 2:])
        sizes[:, 1:-1] = np.where(
            (sizes[:, 1:-1] == 0) & (sizes[:, 2:] > sizes[:, :-2]), around, sizes[:, 1:-1]
        )
        if len(samples) > 1:
            is_held = np.bincount(self.of_item, minlength=len(sizes)) > 0
            sizes[:, -1] = np.where(is_held & (sizes[:, -1] == 0), sizes[:, -2], sizes[:, -1])
        return sizes

    def size_ranges(self, made: OriginSizes) -> tuple[list[int], list[int]]:
        """Returns the smallest and the largest block that each group has ever made."""
        smallest = np.full(len(self.groups), 2**64 - 1, np.uint64)
        largest, (index, found) = np.zeros_like(smallest), index_in(made.origins, self._keys)
        np.minimum.at(smallest, self._group_of_key[found], made.smallest[index[found]])
        np.maximum.at(largest, self._group_of_key[found], made.largest[index[found]])
        return smallest.tolist(), largest.tolist()


def usual(groups: Records, values: Records, count: int, default: int = -1) -> Records:
    """Returns the most frequent value of each of `count` groups. No value may be negative."""
    result = np.full(count, default, np.int64)
    result[groups] = values
    step = 1 + len(groups) // _SAMPLED_BLOCKS
    span = int(values.max(initial=0)) + 1
    sample = groups[::step].astype(np.int64) * span + values[::step].astype(np.int64)
    pairs, counts = np.unique(sample, return_counts=True)
    # Of several assignments to one element, the last one stands.
    of_pair, value = np.divmod(pairs[np.argsort(counts, kind="stable")], span)
    result[of_pair] = value
    return result


def components(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Returns, for each of `count` things, the lowest one that the pairs join it with."""
    leaders = list(range(count))

    def leader(member: int) -> int:
        while leaders[member] != member:
            leaders[member] = leaders[leaders[member]]
            member = leaders[member]
        return member

    for pair in pairs:
        low, high = sorted(map(leader, pair))
        leaders[high] = low
    return list(map(leader, range(count)))

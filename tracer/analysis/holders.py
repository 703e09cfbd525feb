"""Adds up what a heap holds by the stack that allocated it, and judges each stack."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.analysis.reading import Blocks, PeakReading, Range, Reachability, Reading, Sample
from tracer.analysis.trend import growth_per_second, per_hour
from tracer.arrays import Flags, Records
from tracer.capture.model.heap import Block, Holder, Peak, Root, Source
from tracer.sampling import chance, variance

_PEAK_HOLDERS = 20
_MAX_ROOTS_NAMED = 200


class Grouping:
    """Some origins, merged by stack: a walk that was finished later has an id of its own."""

    def __init__(self, reading: Reading, origins: Records) -> None:
        # Neighbouring blocks mostly share their origin, so only the first of each run is sorted.
        starts = np.flatnonzero(np.diff(origins, prepend=~origins[:1]))
        self._keys, inverse = np.unique(origins[starts], return_inverse=True)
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

    def growth(
        self, times: Sequence[float], samples: Sequence[Sample]
    ) -> list[tuple[bool, int | None]]:
        """Whether each group grows, and by how many bytes an hour."""
        sizes = np.zeros((len(self.groups), len(samples)), np.int64)
        for column, sample in enumerate(samples):
            if len(sample.origins):
                index = np.minimum(sample.origins.searchsorted(self._keys), len(sample.origins) - 1)
                found = sample.origins[index] == self._keys
                np.add.at(sizes[:, column], self._group_of_key[found], sample.sizes[index[found]])
        return [
            (rate > 0, per_hour(rate, times)) for rate in growth_per_second(times, sizes).tolist()
        ]


def block_holders(
    reading: Reading,
    shown: Flags,
    source: Source = Source.HEAP,
    *,
    listed_at: int | None = None,
    rate: int = 0,
) -> list[Holder]:
    """Returns the holders of the `shown` blocks.

    With `listed_at`, each has its blocks, with their ages at that time. With a sampling `rate`,
    each block stands for the others like it.
    """
    reachability, blocks = reading.reachability, reading.blocks.where(shown)
    grouping = Grouping(reading, blocks.origin)
    scale = 1 / chance(blocks.size, rate) if rate else np.ones(len(blocks))
    sizes = blocks.size * scale
    columns: dict[str, Sequence[Any]] = {
        "bytes": grouping.sums(sizes),
        "count": grouping.sums(scale),
    }
    if reachability:
        unreached = reachability.unreached[shown]
        found = {
            "bytes": grouping.sums(sizes * unreached),
            "count": grouping.sums(scale * unreached),
        }
        if reachability.scan.doubts:
            columns |= {f"unproven_{unit}": sums for unit, sums in found.items()}
            for name in ("lost_bytes", "lost_count", "indirect_bytes"):
                columns[name] = [None if count else 0 for count in found["count"]]
        else:
            columns |= {f"lost_{unit}": sums for unit, sums in found.items()}
            columns["indirect_bytes"] = grouping.sums(sizes * reachability.indirect[shown])
        columns["held_by"] = _roots(reachability, grouping, blocks, shown)
    if rate:
        columns["error_bytes"] = [
            math.isqrt(each) for each in grouping.sums(variance(blocks.size, rate))
        ]
    if listed_at is not None:
        columns["blocks"] = _listed(grouping, blocks, listed_at)
    return _holders(reading, grouping, source, columns)


def range_holders(
    reading: Reading, ranges: Sequence[Range], resident: Sequence[int] | None
) -> list[Holder]:
    """Groups mapped ranges by the stack that mapped them.

    `resident` has the resident bytes of each range, if they are known.
    """
    grouping = Grouping(reading, np.array([each.origin for each in ranges], np.uint64))
    columns: dict[str, Sequence[Any]] = {
        "bytes": grouping.sums(np.array([each.end - each.start for each in ranges])),
        "count": grouping.sums(np.ones(len(ranges))),
    }
    if resident is not None:
        columns["resident_bytes"] = grouping.sums(np.array(resident))
    return _holders(reading, grouping, Source.MMAP, columns)


def peak_of(reading: Reading, peak: PeakReading) -> Peak | None:
    largest = np.argsort(-peak.sizes)[: 50 * _PEAK_HOLDERS]
    largest = largest[peak.sizes[largest] > 0]
    grouping = Grouping(reading, peak.origins[largest])
    sizes = grouping.sums(peak.sizes[largest])
    holders = [
        Holder(reading.pid, stack, size, 0, name)
        for (stack, name), size in zip(grouping.groups, sizes, strict=True)
    ]
    holders.sort(key=lambda holder: -holder.bytes)
    return Peak(peak.bytes, peak.seconds, tuple(holders[:_PEAK_HOLDERS])) if peak.bytes else None


def _holders(
    reading: Reading, grouping: Grouping, source: Source, columns: dict[str, Sequence[Any]]
) -> list[Holder]:
    growth = grouping.growth(reading.times, reading.samples)
    return [
        Holder(
            reading.pid,
            stack,
            allocated_by=name,
            source=source,
            is_growing=grows,
            bytes_per_hour=rate,
            before_exec=reading.before_exec,
            **dict(zip(columns, row, strict=True)),
        )
        for (stack, name), (grows, rate), *row in zip(
            grouping.groups, growth, *columns.values(), strict=True
        )
    ]


def _roots(
    reachability: Reachability, grouping: Grouping, blocks: Blocks, shown: Flags
) -> list[Root | None]:
    """Returns what holds the oldest kept block of each of the largest groups."""
    held_by, describe = reachability.held_by[shown], reachability.describe_root
    kept = np.flatnonzero(held_by)
    oldest = np.full(len(grouping.groups), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(oldest, grouping.of_item[kept], blocks.time[kept])
    chosen = kept[blocks.time[kept] == oldest[grouping.of_item[kept]]]
    roots = np.zeros(len(grouping.groups), np.uint64)
    roots[grouping.of_item[chosen]] = held_by[chosen]
    names: list[Root | None] = [None] * len(roots)
    for group in np.argsort(grouping.sums(blocks.size))[::-1][:_MAX_ROOTS_NAMED].tolist():
        names[group] = describe(int(roots[group])) if roots[group] else None
    return names


def _listed(grouping: Grouping, blocks: Blocks, now: int) -> list[tuple[Block, ...]]:
    members: list[list[Block]] = [[] for _ in grouping.groups]
    ages = ((now - blocks.time.astype(np.int64)) / 1e9).round(3)
    columns = (grouping.of_item, blocks.address, blocks.size, ages)
    for group, *block in zip(*(column.tolist() for column in columns), strict=True):
        members[group].append(Block(*block))
    return list(map(tuple, members))

"""Adds up what a process holds by the stack that allocated it, and judges each stack."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.capture.heap import Block, Holder, Peak
from tracer.capture.sampling import chance, variance
from tracer.capture.stacks import Stack
from tracer.capture.trend import growth_per_second, per_hour
from tracer.heap.probes import Function
from tracer.heap.ranges import Range
from tracer.heap.tables import Blocks
from tracer.heap.traced import Sample, TracedHeap
from tracer.kernel.maps import Records
from tracer.kernel.pages import PageMap
from tracer.stacks.collector import StackCollector
from tracer.target.mappings import GLIBC_ARENA_ALIGNMENT
from tracer.target.memory import PAGE

_ALLOCATOR_LIBRARY = re.compile(r"lib(je|tc|mi|tbb)malloc")
# Where jemalloc, tcmalloc and mimalloc call mmap, if they are linked into the program.
_ALLOCATOR_FUNCTION = re.compile(r"^(\w*je_|os_)pages_map|^MmapSysAllocator::|^(mi_)?unix_mmap")
_PEAK_HOLDERS = 20
_MAX_ROOTS_NAMED = 200


class Grouping:
    """Some origins, merged by stack: a walk that was finished later has an id of its own."""

    def __init__(self, ledger: "Ledger", origins: Records) -> None:
        # Neighbouring blocks mostly share their origin, so only the first of each run is sorted.
        starts = np.flatnonzero(np.diff(origins, prepend=~origins[:1]))
        self._keys, inverse = np.unique(origins[starts], return_inverse=True)
        described = ledger.describe(self._keys)
        numbers: dict[tuple[int, str | None], int] = {}
        self._group_of_key = np.array(
            [numbers.setdefault((id(stack), name), len(numbers)) for stack, name in described],
            np.int64,
        )
        self.of_item = self._group_of_key[inverse].repeat(np.diff(starts, append=len(origins)))
        self.groups = list({(id(stack), name): (stack, name) for stack, name in described}.values())

    def sums(self, values: Records) -> list[int]:
        """Whole numbers add up exactly, as far as 2**53."""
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


class Ledger:
    """One reading of the kernel's origins, for one process."""

    def __init__(
        self,
        heap: TracedHeap,
        origins: tuple[Records, Records],
        stacks: StackCollector,
        functions: Sequence[Function],
        elapsed: float,
    ) -> None:
        self._heap = heap
        self._keys, self._origins = origins
        self._stacks = stacks
        self._functions = functions
        self.last_sample = elapsed, heap.sample(*origins)
        self._times = [*heap.samples.times, elapsed]
        self._samples = [*heap.samples.values, self.last_sample[1]]

    def describe(self, keys: Records) -> list[tuple[Stack, str | None]]:
        index = np.minimum(self._keys.searchsorted(keys), max(0, len(self._keys) - 1))
        if not len(self._keys):
            return [(stack, None) for stack in self._stacks.named([None] * len(keys))]
        is_known, origins = (self._keys[index] == keys).tolist(), self._origins[index]
        raw = self._stacks.raw
        stacks = self._stacks.named(
            [
                raw(s) if k else None
                for s, k in zip(origins["stack"].tolist(), is_known, strict=True)
            ]
        )
        names = [
            self._functions[f].name if k else None
            for f, k in zip(origins["function"].tolist(), is_known, strict=True)
        ]
        return list(zip(stacks, names, strict=True))

    def heap_holders(
        self, blocks: Blocks, shown: Records, now: int, *, listed: bool, rate: int = 0
    ) -> list[Holder]:
        """With a sampling `rate`, each block stands for the others like it."""
        reachability, blocks = self._heap.reachability, blocks.where(shown)
        grouping = Grouping(self, blocks.origin)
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
            columns["held_by"] = self._roots(grouping, blocks, shown)
        if rate:
            columns["error_bytes"] = [
                math.isqrt(each) for each in grouping.sums(variance(blocks.size, rate))
            ]
        if listed:
            columns["blocks"] = _listed(grouping, blocks, now)
        return self._holders(grouping, "heap", columns)

    def _holders(
        self, grouping: Grouping, source: str, columns: dict[str, Sequence[Any]]
    ) -> list[Holder]:
        growth, pid = grouping.growth(self._times, self._samples), self._heap.process.pid
        return [
            Holder(
                pid,
                stack,
                allocated_by=name,
                source=source,
                is_growing=grows,
                bytes_per_hour=rate,
                **dict(zip(columns, row, strict=True)),
            )
            for (stack, name), (grows, rate), *row in zip(
                grouping.groups, growth, *columns.values(), strict=True
            )
        ]

    def mapping_holders(self, newest: int) -> tuple[list[Holder], int]:
        """Also the resident bytes that an allocator has mapped outside any call that was seen."""
        ranges = [each for each in self._heap.ranges.all if each.time <= newest]
        ranges = [each for each in ranges if not self._is_glibc_heap(each)]
        grouping = Grouping(self, np.array([each.origin for each in ranges], np.uint64))
        columns: dict[str, Sequence[Any]] = {
            "bytes": grouping.sums(np.array([each.end - each.start for each in ranges])),
            "count": grouping.sums(np.ones(len(ranges))),
        }
        with contextlib.suppress(OSError), PageMap(self._heap.process) as pagemap:
            if not self._heap.ended_at:
                pages = [sum(map(len, pagemap.in_use(each.start, each.end))) for each in ranges]
                columns["resident_bytes"] = grouping.sums(np.array(pages) * PAGE)
        holders = [
            h for h in self._holders(grouping, "mmap", columns) if not self._is_in_free(h.stack)
        ]
        unseen = sum(each.resident_bytes or 0 for each in holders if _is_allocators(each.stack))
        return [each for each in holders if not _is_allocators(each.stack)], unseen

    def peak(self, level: Any, started: int) -> Peak | None:
        """Takes a struct heap_level."""
        origins = self._origins
        sizes = np.where(origins["peak"] == level.peak, origins["bytes_at_peak"], origins["bytes"])
        sizes[origins["image"] != self._heap.image] = 0
        largest = np.argsort(-sizes)[: 50 * _PEAK_HOLDERS]
        largest = largest[sizes[largest] > 0]
        grouping = Grouping(self, self._keys[largest])
        holders = [
            Holder(self._heap.process.pid, stack, size, 0, name)
            for (stack, name), size in zip(
                grouping.groups, grouping.sums(sizes[largest]), strict=True
            )
        ]
        holders.sort(key=lambda holder: -holder.bytes)
        seconds = max(0, level.peak_time - started) / 1e9
        return Peak(level.peak, seconds, tuple(holders[:_PEAK_HOLDERS])) if level.peak else None

    def _is_glibc_heap(self, mapped: Range) -> bool:
        """From 2.43, a thread's first free may make an arena, and leave no frame of its own."""
        size, glibc = GLIBC_ARENA_ALIGNMENT, self._heap.glibc
        if not glibc or mapped.start % size or mapped.end - mapped.start != size:
            return False
        ((stack, _),) = self.describe(np.array([mapped.origin], np.uint64))
        return any(each.module == glibc.mapping.name for each in stack.frames[:1])

    def _is_in_free(self, stack: Stack) -> bool:
        """What an allocator maps counts as its blocks. The kernel misses that only in a free."""
        allocators = self._heap.allocators
        frees = {
            s.name for each in allocators for s, how in each.functions.items() if not how.returns
        }
        return any(frame.symbol in frees for frame in stack.frames)

    def _roots(self, grouping: Grouping, blocks: Blocks, shown: Records) -> list[str | None]:
        """What holds the oldest kept block of each of the largest groups."""
        assert self._heap.reachability
        held_by, describe = (
            self._heap.reachability.held_by[shown],
            self._heap.reachability.describe_root,
        )
        kept = np.flatnonzero(held_by)
        oldest = np.full(len(grouping.groups), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(oldest, grouping.of_item[kept], blocks.time[kept])
        chosen = kept[blocks.time[kept] == oldest[grouping.of_item[kept]]]
        roots = np.zeros(len(grouping.groups), np.uint64)
        roots[grouping.of_item[chosen]] = held_by[chosen]
        names: list[str | None] = [None] * len(roots)
        for group in np.argsort(grouping.sums(blocks.size))[::-1][:_MAX_ROOTS_NAMED].tolist():
            names[group] = describe(int(roots[group])) if roots[group] else None
        return names


def _is_allocators(stack: Stack) -> bool:
    return any(
        _ALLOCATOR_LIBRARY.match(each.module) or _ALLOCATOR_FUNCTION.search(each.function or "")
        for each in stack.frames[:1]
    )


def _listed(grouping: Grouping, blocks: Blocks, now: int) -> list[tuple[Block, ...]]:
    members: list[list[Block]] = [[] for _ in grouping.groups]
    ages = ((now - blocks.time.astype(np.int64)) / 1e9).round(3)
    columns = (grouping.of_item, blocks.address, blocks.size, ages)
    for group, *block in zip(*(column.tolist() for column in columns), strict=True):
        members[group].append(Block(*block))
    return list(map(tuple, members))

"""A process's resident memory by kind and by mapping, from /proc/PID/smaps."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.capture.model.heap import Resident
from tracer.capture.model.rss import MemoryKind, Part
from tracer.memory.glibc.arenas import GLIBC_ARENA_ALIGNMENT
from tracer.memory.glibc.thread_stacks import stacks_ending_in
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE
from tracer.process.proc.mappings import parse_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import PageMap
from tracer.process.proc.process import Process, read_text

_COUNTS = re.compile(r"\nRss: +(\d+).*?\nAnonymous: +(\d+).*?\nSwap: +(\d+)", re.DOTALL)
_LARGEST_GUARD, _SMALLEST_STACK = 2**20, 2**14
_MAPPINGS_KEPT = 5


@dataclass(frozen=True, slots=True)
class Region:
    """One mapping, with its kind and its resident bytes."""

    kind: MemoryKind
    # Anonymous memory has none, and is matched by its addresses.
    name: str
    start: int
    end: int
    bytes: int


def read_regions(process: Process) -> list[Region]:
    text = read_text(process.live_folder() / "smaps")
    mappings, counts = parse_mappings(text), _COUNTS.findall(text)
    if not mappings or len(mappings) != len(counts):
        raise ProcessLookupError(process.pid)
    regions, stack_ends = [], _stack_ends(process, mappings)
    for before, mapping, sizes in zip((None, *mappings), mappings, counts, strict=False):
        resident, anonymous, swap = (int(each) * 1024 for each in sizes)
        kind = MemoryKind.STACK if mapping.end in stack_ends else _kind(mapping, before)
        parts = {kind: resident, MemoryKind.SWAP: swap}
        if kind == MemoryKind.FILE:
            parts |= {MemoryKind.FILE: resident - anonymous, MemoryKind.ANONYMOUS: anonymous}
        regions += [
            Region(k, mapping.path, mapping.start, mapping.end, n) for k, n in parts.items() if n
        ]
    return regions


def coarse_regions(resident: Resident) -> list[Region]:
    """Returns one region for each kind of memory.

    It stands in for smaps, which only root may read for another user's process.
    """
    return [
        Region(MemoryKind(kind), f"[{kind}]", 0, 0, size) for kind, size in vars(resident).items()
    ]


def by_kind(first: Sequence[Region], last: Sequence[Region]) -> tuple[Part, ...]:
    return tuple(
        Part(
            kind,
            "",
            *(sum(each.bytes for each in side if each.kind == kind) for side in (first, last)),
        )
        for kind in MemoryKind
    )


def changed_mappings(first: Sequence[Region], last: Sequence[Region]) -> tuple[Part, ...]:
    """Returns the mappings that grew the most.

    An unnamed one is compared with all that it now covers.
    """
    now: Counter[tuple[MemoryKind, str]] = Counter()
    start: Counter[tuple[MemoryKind, str]] = Counter()
    for region in last:
        now[region.kind, region.name or f"{region.start:#x}"] += region.bytes
    later = [region for region in last if not region.name]
    at = 0
    for region in first:
        while not region.name and at < len(later) and later[at].end <= region.start:
            at += 1
        is_covered = not region.name and at < len(later) and later[at].start < region.end
        start[region.kind, f"{later[at].start:#x}" if is_covered else region.name] += region.bytes
    parts = (Part(kind, name, start[kind, name], size) for (kind, name), size in now.items())
    grown = sorted(
        (part for part in parts if part.now > part.start), key=lambda part: part.start - part.now
    )
    return tuple(grown[:_MAPPINGS_KEPT])


def _stack_ends(process: Process, mappings: Sequence[Mapping]) -> set[int]:
    """Returns the ends of the mappings that end in a thread's stack and have no guard mapping."""
    # The last page may be the guard of the next stack.
    ends = {
        each.end - pages * PAGE: each.end
        for before, each in zip((None, *mappings), mappings, strict=False)
        if each.size >= _SMALLEST_STACK and _kind(each, before) == MemoryKind.ANONYMOUS
        for pages in (1, 2)
    }
    with contextlib.suppress(OSError), PageMap(process) as pagemap:
        memory = LiveMemory(process, np.array(pagemap.have_content(ends), np.uint64))
        stacks = stacks_ending_in(memory, memory.pages)
        return {ends[each.control_block // PAGE * PAGE] for each in stacks if each.has_guard}
    return set()


def _kind(mapping: Mapping, before: Mapping | None) -> MemoryKind:
    if mapping.path in ("[heap]", "[stack]"):
        return MemoryKind(mapping.path.strip("[]"))
    if mapping.is_shared_memory:
        return MemoryKind.SHARED
    if mapping.inode:
        return MemoryKind.FILE
    if mapping.start % GLIBC_ARENA_ALIGNMENT == 0 and mapping.size <= GLIBC_ARENA_ALIGNMENT:
        return MemoryKind.HEAP
    return (
        MemoryKind.STACK
        if before and before.guards(mapping) and before.size <= _LARGEST_GUARD
        else MemoryKind.ANONYMOUS
    )

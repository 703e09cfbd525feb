"""A process's resident memory by kind and by mapping, from /proc/PID/smaps."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.capture.heap import Resident
from tracer.capture.rss import KINDS, Part
from tracer.kernel.pages import PageMap
from tracer.target.mappings import GLIBC_ARENA_ALIGNMENT, Mapping, parse_mappings
from tracer.target.memory import PAGE, LiveMemory
from tracer.target.process import Process, read_text
from tracer.target.thread_stacks import stacks_ending_in

_COUNTS = re.compile(r"\nRss: +(\d+).*?\nAnonymous: +(\d+).*?\nSwap: +(\d+)", re.DOTALL)
_LARGEST_GUARD, _SMALLEST_STACK = 2**20, 2**14
_MAPPINGS_KEPT = 5


@dataclass(frozen=True, slots=True)
class Region:
    kind: str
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
        kind = "stack" if mapping.end in stack_ends else _kind(mapping, before)
        parts = {kind: resident, "swap": swap}
        if kind == "file":
            parts |= {"file": resident - anonymous, "anonymous": anonymous}
        regions += [
            Region(k, mapping.path, mapping.start, mapping.end, n) for k, n in parts.items() if n
        ]
    return regions


def coarse_regions(resident: Resident) -> list[Region]:
    """For another user's process, whose smaps only root may read."""
    return [Region(kind, f"[{kind}]", 0, 0, size) for kind, size in vars(resident).items()]


def by_kind(first: Sequence[Region], last: Sequence[Region]) -> tuple[Part, ...]:
    return tuple(
        Part(
            kind,
            "",
            *(sum(each.bytes for each in side if each.kind == kind) for side in (first, last)),
        )
        for kind in KINDS
    )


def changed_mappings(first: Sequence[Region], last: Sequence[Region]) -> tuple[Part, ...]:
    """Those that grew the most. An unnamed one is compared with all that it now covers."""
    now: Counter[tuple[str, str]] = Counter()
    start: Counter[tuple[str, str]] = Counter()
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
    """Of the mappings that end in a thread's stack, and have no guard mapping to tell them by."""
    # The last page may be the guard of the next stack.
    ends = {
        each.end - pages * PAGE: each.end
        for before, each in zip((None, *mappings), mappings, strict=False)
        if each.size >= _SMALLEST_STACK and _kind(each, before) == "anonymous"
        for pages in (1, 2)
    }
    with contextlib.suppress(OSError), PageMap(process) as pagemap:
        memory = LiveMemory(process, np.array(pagemap.have_content(ends), np.uint64))
        stacks = stacks_ending_in(memory, memory.pages)
        return {ends[each.control_block // PAGE * PAGE] for each in stacks if each.has_guard}
    return set()


def _kind(mapping: Mapping, before: Mapping | None) -> str:
    if mapping.path in ("[heap]", "[stack]"):
        return mapping.path.strip("[]")
    if mapping.is_shared_memory:
        return "shared"
    if mapping.inode:
        return "file"
    if mapping.start % GLIBC_ARENA_ALIGNMENT == 0 and mapping.size <= GLIBC_ARENA_ALIGNMENT:
        return "heap"
    return (
        "stack"
        if before and before.guards(mapping) and before.size <= _LARGEST_GUARD
        else "anonymous"
    )

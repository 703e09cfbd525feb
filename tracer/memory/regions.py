"""A process's resident memory by mapping, and what each mapping is used for."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.arrays import bytes_on
from tracer.capture.model.rss import MemoryKind
from tracer.memory.glibc.arenas import GLIBC_ARENA_ALIGNMENT
from tracer.memory.glibc.thread_stacks import stacks_ending_in
from tracer.process.image.image import ProcessImage
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE
from tracer.process.proc.mappings import latest_of, parse_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import PageMap
from tracer.process.proc.process import Process, read_text

_COUNTS = re.compile(r"\nRss: +(\d+).*?\nAnonymous: +(\d+).*?\nSwap: +(\d+)", re.DOTALL)
_LARGEST_GUARD, _SMALLEST_STACK = 2**20, 2**14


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
    latest = latest_of(mappings)
    mappings, counts = [mappings[at] for at in latest], [counts[at] for at in latest]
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


def regions_in(image: ProcessImage) -> list[Region]:
    """Counts each page that an image has, for a process that cannot be asked."""
    ends = np.array([(each.start, each.end) for each in image.mappings], np.uint64).reshape(-1, 2)
    sizes = bytes_on(image.memory.pages, *ends.T).tolist()
    regions = []
    for before, each, size in zip((None, *image.mappings), image.mappings, sizes, strict=False):
        kind = _kind(each, before)
        if kind == MemoryKind.FILE and "w" in each.permissions:
            kind = MemoryKind.ANONYMOUS
        regions += [Region(kind, each.path, each.start, each.end, size)] * bool(size)
    return regions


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

"""How a process's resident memory has changed, by kind and by mapping."""

from collections import Counter
from collections.abc import Sequence

from tracer.capture.model.heap import Resident
from tracer.capture.model.rss import MemoryKind, Part
from tracer.memory.regions import Region

_MAPPINGS_KEPT = 5


def coarse_regions(resident: Resident) -> list[Region]:
    """Returns one region for each kind of memory.

    It stands in for smaps, which only root may read for another user's process.
    """
    kinds = (MemoryKind.ANONYMOUS, MemoryKind.FILE, MemoryKind.SHARED, MemoryKind.SWAP)
    return [Region(kind, f"[{kind}]", 0, 0, getattr(resident, kind)) for kind in kinds]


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

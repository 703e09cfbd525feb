"""From a process image and its scan to a census. Live processes and cores both come here."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from tracer.arrays import Flags, Words
from tracer.binary.go_code import is_go
from tracer.capture.model.account import DamageKind
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.census import Census, Group
from tracer.capture.model.heap import AllocatorInfo, AllocatorKind
from tracer.commands.heap.grouping import Grouper
from tracer.errors import MemtraceError
from tracer.memory.account import account_of, walk_totals
from tracer.memory.allocators.search import GLIBC, other_allocators
from tracer.memory.glibc.chunks import Chunks
from tracer.memory.reachability.retention import Retention
from tracer.memory.reachability.root_names import RootNames
from tracer.memory.reachability.roots import Place, stack_spans
from tracer.memory.regions import Region
from tracer.memory.scan.scanner import Scanned
from tracer.memory.scan.walked import WalkedBlocks
from tracer.process.image.image import ProcessImage
from tracer.runtimes.go.spans import find_spans

Result = tuple[Census, list[Group]]


def describe_memory(
    pid: int,
    image: ProcessImage,
    regions: Sequence[Region],
    resident: Words,
    blocks: WalkedBlocks,
    glibc: str | None,
) -> Census:
    """Returns a census with its account and its walk, and no scan yet."""
    chunks, program = blocks.chunks, image.objects[0].elf if image.objects else None
    go = find_spans(image)
    others = other_allocators(image.objects)
    missing = [
        Caveat(CaveatKind.OTHER_ALLOCATOR, name=name)
        for name in dict.fromkeys(each.name for each in others)
    ]
    if go or (program and is_go(program)):
        missing.append(Caveat(CaveatKind.GO_HEAP))
    has_walk = bool(len(chunks.walked) or chunks.tops)
    if has_walk and not chunks.is_complete:
        missing.append(Caveat(CaveatKind.WALK_INCOMPLETE))
    elif not (has_walk or glibc or missing):
        missing.append(Caveat(CaveatKind.UNKNOWN_ALLOCATOR))
    # Beside another allocator, glibc's is worth a mention only if it has been used.
    has_walk &= bool(len(chunks.sizes) or chunks.damage or not missing)
    own = [AllocatorInfo(AllocatorKind.LIBRARY, GLIBC, PurePath(glibc or "libc.so.6").name)]
    return Census(
        pid,
        account_of(regions, resident, stack_spans(image), chunks, go),
        (*others, *own * has_walk),
        walk_totals(chunks, resident) if has_walk else None,
        missing=tuple(missing),
    )


def with_scan(
    census: Census,
    found: Scanned,
    chunks: Chunks,
    grouper: Grouper,
    maybe_stacks: Flags | None = None,
) -> Census:
    """Gives the grouper each block's fate. `maybe_stacks` marks those that the kernel may hold."""
    graph, sizes = found.links.graph, found.links.nodes.extents.sizes
    is_lost, scan = found.held_by == 0, found.scan
    damage = census.walk.damage if census.walk else ()
    if is_lost.any() and any(each.kind == DamageKind.FREE_LIST for each in damage):
        scan = replace(scan, doubts=(*scan.doubts, Caveat(CaveatKind.DAMAGED_FREE_LIST)))
    is_unproven = np.full(len(sizes), bool(scan.doubts))
    if maybe_stacks is not None and maybe_stacks.any() and not scan.doubts:
        is_unproven, scan = (
            maybe_stacks,
            replace(scan, doubts=(Caveat(CaveatKind.MAYBE_SIGNAL_STACK),)),
        )
    if not scan.is_exact:
        # A root in a walked span, or beyond a top chunk, lies in a block that came after the walk.
        tops = ((start, found.image.mapping_at(start)) for start, _ in chunks.tops)
        spans = [*chunks.walked.tolist(), *((at, heap.end) for at, heap in tops if heap)]
        graph.keep(graph.take_roots(spans)[1], Place.CHANGING)
    grouper.add_lost(graph, is_lost, is_unproven)
    grouper.add_kept(Retention(graph, found.held_by, sizes, RootNames(found.image)))
    return replace(
        census, scan=replace(scan, is_lower_bound=scan.is_lower_bound or bool(census.missing))
    )


def too_large(subject: object) -> MemtraceError:
    return MemtraceError(
        f"{subject} has more blocks or pointers than this host has spare memory to look at.",
        "Save a core with gcore, and run `memtrace heap --core` on a larger machine.",
    )

"""From one reading of a traced heap to its part of the capture. Nothing here looks at a process."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.analysis.accounting import AccountHistory, explain
from tracer.analysis.holders import block_holders, growing_buffers, peak_of, range_holders
from tracer.analysis.reading import PeakReading, Range, Reading
from tracer.analysis.suppressions import Rule
from tracer.analysis.untraced import later_holders, older_holders, with_first_touches
from tracer.arrays import Flags
from tracer.capture.model.account import AccountChange, PartKind
from tracer.capture.model.caveats import Caveat
from tracer.capture.model.heap import HeapActivity, Holder, Scan, Source
from tracer.capture.model.stacks import Frame, Stack
from tracer.commands.leaks.coverage import Coverage, unseen_activity
from tracer.commands.leaks.options import HeapOptions
from tracer.memory.allocators.search import GLIBC, Allocator
from tracer.memory.glibc.arenas import GLIBC_ARENA_ALIGNMENT
from tracer.runtimes.go.heap import GoReading
from tracer.sampling import chance

_ALLOCATOR_LIBRARY = re.compile(r"lib(je|tc|mi|tbb)malloc")
# Where jemalloc, tcmalloc and mimalloc call mmap, if they are linked into the program.
_ALLOCATOR_FUNCTION = re.compile(r"^(\w*je_|os_)pages_map|^MmapSysAllocator::|^(mi_)?unix_mmap")


@dataclass(frozen=True)
class HeapReading:
    """All that was read of one traced heap, for one report."""

    recorded: Reading
    coverage: Coverage
    peak: PeakReading
    allocators: tuple[Allocator, ...]
    # Which blocks the allocator has back, though no free of them was seen.
    freed: Flags
    # The anonymous mappings, and the resident bytes of each if the process could be asked.
    ranges: tuple[Range, ...]
    resident: tuple[int, ...] | None
    go: GoReading | None
    # On the kernel's clock, in nanoseconds: its moment, and the time of the newest block to show.
    now: int
    newest: int
    has_ended: bool
    not_scanned: Caveat | None
    cost_seconds: float
    children: int
    history: AccountHistory | None
    # Whether the guard took the probes off, and how the census went that stands in for the scan.
    is_cut_off: bool
    census: Scan | None


@dataclass(frozen=True)
class HeapResult:
    """One heap's part of a capture."""

    holders: tuple[Holder, ...]
    activity: HeapActivity
    untraced: tuple[Holder, ...]


def result_of(
    reading: HeapReading, options: HeapOptions, faults: Sequence[Holder] = ()
) -> HeapResult:
    """`faults` has the stacks that first touched its pages once the probes were off."""
    recorded, go, usage, rate = reading.recorded, reading.go, reading.coverage.usage, options.sample
    blocks, is_held = recorded.blocks, ~reading.freed
    young = is_held & (blocks.time > reading.newest)
    young &= ~growing_buffers(recorded, young)
    shown = is_held & ~young
    holders = block_holders(
        replace(recorded, survey=None) if reading.is_cut_off else recorded,
        shown,
        held=is_held,
        history=None if reading.census else reading.history,
        listed_at=reading.now if options.list_blocks else None,
        rate=rate,
    )
    mapped, mapped_by_allocator = _mapping_holders(reading)
    holders += mapped

    young_scale = 1 / chance(blocks.size[young], rate) if rate else np.ones(young.sum())
    history, peak = recorded.moments, peak_of(recorded, reading.peak)
    young_mapped = sum(
        each.end - each.start for each in reading.ranges if each.time > reading.newest
    )
    young_bytes = round((blocks.size[young] * young_scale).sum())
    in_go = [replace(each, before_exec=recorded.before_exec) for each in (go.holders if go else ())]
    account, traced, untraced = _with_account(reading, [*in_go, *holders], faults, young_bytes)
    explained = (
        reading.peak.bytes + young_mapped + max(0, account.of(PartKind.FREE) if account else 0)
    )
    allocators = [go.info] if go and not go.problem else []
    activity = HeapActivity(
        recorded.pid,
        (*allocators, *(each.info for each in reading.allocators if each.name)),
        usage["allocations"] if reading.allocators else None,
        usage["frees"] if reading.allocators else None,
        reading.cost_seconds,
        young_bytes=young_bytes,
        young_count=round(young_scale.sum()),
        young_lost_count=_only_young_losses(recorded, young, options.suppressions),
        scan=recorded.reachability.scan if recorded.reachability else reading.census,
        not_scanned=reading.not_scanned,
        peak=peak,
        history=history,
        untraced_children=0 if options.follow else reading.children,
        go_problem=go.problem if go else None,
        before_exec=recorded.before_exec,
        ended_at=round(recorded.times[-1], 3) if reading.has_ended else None,
        unseen=tuple(
            unseen_activity(
                reading.coverage, options, history, explained, holders, mapped_by_allocator
            )
        ),
        account=account,
    )
    return HeapResult(tuple(traced), activity, tuple(untraced))


def _with_account(
    reading: HeapReading, traced: list[Holder], faults: Sequence[Holder], young_bytes: int
) -> tuple[AccountChange | None, list[Holder], list[Holder]]:
    """Returns the account, and the traced and the untraced holders as it judges them."""
    recorded, history = reading.recorded, reading.history
    if not history:
        return None, traced, []
    untraced = older_holders(recorded, traced)
    if not reading.is_cut_off:
        account, judged = explain(history, traced, young_bytes)
        return account, judged, untraced
    later = later_holders(recorded, traced, history)
    # The probes last saw these long ago. Their trend stands only if nothing newer is known.
    lasting, stale = [], []
    for each in traced:
        if each.source == Source.GO or (each.is_growing and not later):
            lasting.append(each)
        else:
            stale.append(replace(each, is_growing=False, bytes_per_hour=None, growth_bytes=0))
    is_explained = any(each.is_growing for each in lasting)
    touches = with_first_touches(later, () if is_explained else faults)
    account, judged = explain(history, [*lasting, *touches])
    return account, [*judged[: len(lasting)], *stale], [*judged[len(lasting) :], *untraced]


def _only_young_losses(recorded: Reading, young: Flags, rules: Sequence[Rule]) -> int:
    """Counts the lost blocks of stacks that have no older one to show, and are not suppressed."""
    found, origins = recorded.reachability, recorded.blocks.origin
    if not found or found.scan.doubts or not (chosen := found.unreached & young).any():
        return 0
    chosen &= ~np.isin(origins, origins[found.unreached & ~young])
    return sum(
        holder.count
        for holder in block_holders(recorded, chosen)
        if not any(rule.matches(holder) for rule in rules)
    )


def _mapping_holders(reading: HeapReading) -> tuple[list[Holder], int]:
    """Returns them, and the resident bytes that an allocator has mapped in no known call."""
    shown = [
        each.time <= reading.newest and not _is_glibc_heap(reading, each) for each in reading.ranges
    ]
    resident = (
        None if reading.resident is None else list(itertools.compress(reading.resident, shown))
    )
    holders = range_holders(
        reading.recorded, list(itertools.compress(reading.ranges, shown)), resident
    )
    # What an allocator maps counts as its blocks. The kernel misses that only in a free.
    frees = {
        s.name
        for each in reading.allocators
        for s, how in each.functions.items()
        if not how.returns
    }
    holders = [h for h in holders if not any(frame.symbol in frees for frame in h.stack.frames)]
    # With cgo, Go maps its heap through the C library. Its profile has that memory already.
    if reading.go and not reading.go.problem:
        holders = [h for h in holders if not any(map(_maps_for_go, h.stack.frames[:1]))]
    unseen = sum(each.resident_bytes or 0 for each in holders if _is_allocators(each.stack))
    return [each for each in holders if not _is_allocators(each.stack)], unseen


def _is_glibc_heap(reading: HeapReading, mapped: Range) -> bool:
    """Whether glibc's allocator made this mapping for its own chunks.

    From glibc 2.43, a thread's first free may make an arena, and leave no frame of its own.
    """
    if mapped.start % GLIBC_ARENA_ALIGNMENT or mapped.end - mapped.start != GLIBC_ARENA_ALIGNMENT:
        return False
    glibc = [each.owner.mapping.name for each in reading.allocators if each.name == GLIBC]
    ((stack, _),) = reading.recorded.describe(np.array([mapped.origin], np.uint64))
    return any(each.module in glibc for each in stack.frames[:1])


def _maps_for_go(frame: Frame) -> bool:
    return frame.function == "x_cgo_mmap"


def _is_allocators(stack: Stack) -> bool:
    return any(
        _ALLOCATOR_LIBRARY.match(each.module) or _ALLOCATOR_FUNCTION.search(each.function or "")
        for each in stack.frames[:1]
    )

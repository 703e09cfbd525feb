"""Adds up what a heap holds by the stack that allocated it, and judges each stack."""

import math
from collections.abc import Sequence

import numpy as np

from tracer.analysis.accounting import AccountHistory
from tracer.analysis.callers import wrappers_in
from tracer.analysis.grouping import Columns, Grouping
from tracer.analysis.reading import Blocks, PeakReading, Range, Reachability, Reading
from tracer.analysis.stack_growth import stack_rates
from tracer.analysis.structure import structure_of, with_globals
from tracer.analysis.trend import growth_per_second, per_hour
from tracer.analysis.turnover import NewBlocks, usable_sizes
from tracer.analysis.wrappers import Use, find_wrappers
from tracer.arrays import Flags, Records, bytes_on, index_in
from tracer.capture.model.heap import Block, Holder, Peak, Root, RootKind, Source
from tracer.sampling import chance, variance

_PEAK_HOLDERS = 20
_MAX_ROOTS_NAMED = 200
# Stacks that hold nothing at the end are named too, as evidence, up to this many.
_MAX_EMPTIED = 2000
# From this size on, glibc gives a block a mapping of its own.
_LARGE_BLOCK = 2**17


def block_holders(
    reading: Reading,
    shown: Flags,
    *,
    held: Flags | None = None,
    history: AccountHistory | None = None,
    listed_at: int | None = None,
    rate: int = 0,
) -> list[Holder]:
    """Returns the holders of the `shown` blocks. All that are `held` count towards the trends.

    With `listed_at`, each has its blocks, with their ages at that time. With a sampling `rate`,
    each block stands for the others like it.
    """
    held = shown if held is None else held
    reachability, blocks, shown = reading.reachability, reading.blocks.where(held), shown[held]
    grouping = Grouping(reading, blocks.origin, _emptied(reading, blocks))
    scale = 1 / chance(blocks.size, rate) if rate else np.ones(len(blocks))
    sizes, is_lost = blocks.size * scale * shown, np.zeros(len(blocks), bool)
    columns: Columns = {"bytes": grouping.sums(sizes), "count": grouping.sums(scale * shown)}
    if reachability:
        is_lost = reachability.unreached[held] & (not reachability.scan.doubts)
        columns |= _losses(reachability, grouping, held, sizes, scale * shown)
        columns["held_by"] = _roots(reachability, grouping, blocks, held)
        if reading.survey:
            columns["held_by"] = with_globals(reading.survey, grouping, blocks, columns["held_by"])
    if rate:
        errors = grouping.sums(variance(blocks.size, rate) * shown)
        columns["error_bytes"] = list(map(math.isqrt, errors))
    if listed_at is not None:
        columns["blocks"] = _listed(grouping, blocks, shown, listed_at)
    added: Records = np.ones(len(grouping.groups))
    if history:
        kept = np.array(grouping.sums(sizes * ~is_lost))
        new = _new_blocks(history, grouping, blocks, scale, is_lost, _kin(grouping, columns))
        shares, may_grow = history.turnover(new)
        added = (1 - shares) * may_grow
        columns["replaced_bytes"] = (kept * shares).round().astype(int).tolist()
        columns |= _placement(history, grouping, blocks, scale * shown)
    lost = _lost_series(reading, grouping, blocks, blocks.size * scale, is_lost)
    columns |= _trends(reading, grouping, columns, lost, added)
    if reading.survey:
        columns |= structure_of(reading.survey, grouping, blocks, is_lost, columns)
    columns["wrappers"] = _wrappers(reading, grouping, columns)
    return _holders(reading, grouping, Source.HEAP, columns)


def growing_buffers(reading: Reading, young: Flags) -> Flags:
    """Marks the young blocks that are a growing buffer, which is resized all the time."""
    blocks = reading.blocks
    chosen = young & (blocks.size >= _LARGE_BLOCK // 2)
    if chosen.any():
        chosen &= ~np.isin(blocks.origin, np.unique(blocks.origin[~young]))
        grouping = Grouping(reading, blocks.origin[chosen])
        rates = growth_per_second(reading.times, grouping.series(reading.samples))
        chosen[chosen] = rates[grouping.of_item] > 0
    return chosen


def page_holders(reading: Reading, is_shared: Flags) -> list[Holder]:
    """Groups pages by the stack that first touched them."""
    pages = reading.blocks
    grouping = Grouping(reading, pages.origin)
    columns: Columns = {
        "bytes": grouping.sums(pages.size),
        "count": grouping.sums(np.ones(len(pages))),
        "growth_bytes": grouping.sums(pages.size * ~is_shared),
    }
    added = np.array(columns["growth_bytes"]) / np.array(columns["bytes"])
    columns |= _trends(reading, grouping, columns, None, added)
    return _holders(reading, grouping, Source.FAULTS, columns)


def range_holders(
    reading: Reading, ranges: Sequence[Range], resident: Sequence[int] | None
) -> list[Holder]:
    """Groups mapped ranges by the stack that mapped them.

    `resident` has the resident bytes of each range, if they are known.
    """
    grouping = Grouping(reading, np.array([each.origin for each in ranges], np.uint64))
    columns: Columns = {
        "bytes": grouping.sums(np.array([each.end - each.start for each in ranges])),
        "count": grouping.sums(np.ones(len(ranges))),
    }
    if resident is not None:
        columns["resident_bytes"] = grouping.sums(np.array(resident))
    added = np.array(columns.get("resident_bytes", columns["bytes"])) / np.array(columns["bytes"])
    columns |= _trends(reading, grouping, columns, None, added)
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
    reading: Reading, grouping: Grouping, source: Source, columns: Columns
) -> list[Holder]:
    rows = zip(grouping.groups, columns["count"], *columns.values(), strict=True)
    return [
        Holder(
            reading.pid,
            stack,
            allocated_by=name,
            source=source,
            before_exec=reading.before_exec,
            **dict(zip(columns, row, strict=True)),
        )
        for (stack, name), count, *row in rows
        if count
    ]


def _emptied(reading: Reading, blocks: Blocks) -> Records:
    """Returns origins that may hold nothing now. Those with the largest blocks come first."""
    made = reading.made
    order = np.argsort(made.largest)[::-1][: _MAX_EMPTIED * bool(len(blocks))]
    return made.origins[order[made.largest[order] > 0]]


def _losses(
    reachability: Reachability, grouping: Grouping, held: Flags, sizes: Records, counts: Records
) -> Columns:
    unreached = reachability.unreached[held]
    found = {"bytes": grouping.sums(sizes * unreached), "count": grouping.sums(counts * unreached)}
    if reachability.scan.doubts:
        unknown = [None if count else 0 for count in found["count"]]
        columns: Columns = dict.fromkeys(("lost_bytes", "lost_count", "indirect_bytes"), unknown)
        return columns | {f"unproven_{unit}": sums for unit, sums in found.items()}
    columns = {f"lost_{unit}": sums for unit, sums in found.items()}
    return columns | {"indirect_bytes": grouping.sums(sizes * reachability.indirect[held])}


def _new_blocks(
    history: AccountHistory,
    grouping: Grouping,
    blocks: Blocks,
    scale: Records,
    is_lost: Flags,
    kin: Records,
) -> NewBlocks:
    chosen = blocks.time > (history.first.time if history.first else 0)
    if history.last:
        chosen &= blocks.time <= history.last.time
    return NewBlocks(
        grouping.of_item[chosen],
        len(grouping.groups),
        blocks.address[chosen],
        usable_sizes(blocks.size[chosen]),
        scale[chosen],
        is_lost[chosen],
        kin,
    )


def _kin(grouping: Grouping, columns: Columns) -> Records:
    """Gives one number to the stacks that one global keeps."""
    roots, numbers = columns.get("held_by") or [None] * len(grouping.groups), dict[object, int]()
    keys = (root if root and root.kind == RootKind.GLOBAL else at for at, root in enumerate(roots))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _placement(
    history: AccountHistory, grouping: Grouping, blocks: Blocks, counts: Records
) -> Columns:
    """Returns what each stack has never touched, and the free memory that it pins."""
    is_large, untouched = blocks.size >= _LARGE_BLOCK, np.zeros(len(blocks))
    starts, sizes = blocks.address[is_large], blocks.size[is_large]
    if not (last := history.last):
        # The process has gone, and cannot have touched more than it grew by.
        most = max(each.private for each in history.residents) + history.last_rise
        untouched[is_large] = sizes * max(0, 1 - most / max(1, int(sizes.sum())))
        return {"untouched_bytes": grouping.sums(untouched * counts)}
    untouched[is_large] = sizes - bytes_on(last.pages, starts, starts + sizes)
    untouched[blocks.time > last.time] = 0
    pinned, (pinning, amounts) = np.zeros(len(blocks)), last.pinned
    index, is_traced = index_in(blocks.address, last.starts[pinning])
    pinned[index[is_traced]] = amounts[is_traced]
    return {
        "untouched_bytes": grouping.sums(untouched * counts),
        "pinned_bytes": grouping.sums(pinned),
    }


def _lost_series(
    reading: Reading, grouping: Grouping, blocks: Blocks, sizes: Records, is_lost: Flags
) -> Records | None:
    """Returns how much of what each stack has lost it had made by each sample."""
    if not is_lost.any():
        return None
    series = np.zeros((len(grouping.groups), len(reading.times) + 1), np.int64)
    seconds = (blocks.time[is_lost].astype(np.int64) - reading.started) / 1e9
    columns = np.searchsorted(reading.times, seconds)
    np.add.at(series, (grouping.of_item[is_lost], columns), sizes[is_lost].astype(np.int64))
    return series[:, :-1].cumsum(axis=1)


def _trends(
    reading: Reading, grouping: Grouping, columns: Columns, lost: Records | None, added: Records
) -> Columns:
    """`added` is the share of each stack's kept bytes that is new to the process."""
    times, stacks = reading.times, [stack for stack, _ in grouping.groups]
    kept, lost_rates = grouping.series(reading.samples), np.zeros(len(stacks))
    if lost is not None:
        kept, lost_rates = (kept - lost).clip(0), stack_rates(times, lost, stacks)
        # The two series are measured in different ways, so their difference is never quite zero.
        added = added * (np.array(columns["count"]) > np.array(columns["lost_count"]))
    touched = 1 - np.array(columns.get("untouched_bytes", 0)) / np.maximum(columns["bytes"], 1)
    kept_rates, lost_rates = (
        stack_rates(times, kept, stacks) * added * touched,
        lost_rates * touched,
    )
    rates = kept_rates + lost_rates
    found: Columns = {
        "is_growing": (rates > 0).tolist(),
        "bytes_per_hour": [per_hour(each, times) for each in rates.tolist()],
    }
    if lost is not None:
        found["kept_grows"] = (kept_rates > 0).tolist()
        found["lost_per_hour"] = [per_hour(each, times) for each in lost_rates.tolist()]
    return found


def _wrappers(reading: Reading, grouping: Grouping, columns: Columns) -> list[tuple[str, ...]]:
    nothing = [None] * len(grouping.groups)
    names = ("lost_count", "is_growing", "count", "type", "held_by")
    rows = zip(*(columns.get(name, nothing) for name in names), strict=True)
    # A buffer that is resized is always larger than it was under its earlier callers.
    fates = [
        (True, kind) if lost else (False, root) if grows and count > 2 else None
        for lost, grows, count, kind, root in rows
    ]
    if not any(fates):
        return [()] * len(fates)
    stacks = [stack for stack, _ in grouping.groups]
    uses = zip(stacks, *grouping.size_ranges(reading.made), fates, strict=True)
    found = find_wrappers([Use(*each, is_lost=bool(each[-1] and each[-1][0])) for each in uses])
    return [wrappers_in(stack, found) for stack in stacks] if found else [()] * len(fates)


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


def _listed(grouping: Grouping, blocks: Blocks, shown: Flags, now: int) -> list[tuple[Block, ...]]:
    members: list[list[Block]] = [[] for _ in grouping.groups]
    ages = ((now - blocks.time.astype(np.int64)) / 1e9).round(3)
    columns = (grouping.of_item, blocks.address, blocks.size, ages)
    for group, *block in zip(*(column[shown].tolist() for column in columns), strict=True):
        members[group].append(Block(*block))
    return list(map(tuple, members))

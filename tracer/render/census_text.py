"""The report of `heap`."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from tracer.analysis.census import (
    Total,
    by_holder,
    by_loss,
    by_type,
    census_findings,
    groups_by_pid,
)
from tracer.capture.model.account import PartKind
from tracer.capture.model.census import Census, CensusCapture, Fate, Group
from tracer.capture.model.heap import Root
from tracer.render.census_verdict import verdict
from tracer.render.census_words import PARTS, block_size, mostly, type_name, with_parts
from tracer.render.run_facts import run_facts
from tracer.render.sections import Facts, Item, Listing, Paragraph, Report, Row, Section, Table
from tracer.render.text import clip
from tracer.render.view import View
from tracer.render.words import describe_allocators
from tracer.units import counted, format_duration, format_size

# Mappings are listed if this much of a process is not in glibc's heap.
_SHARE_OUTSIDE = 0.5
_NOTABLE_SHARE = 0.01
# Of a holder's name, and of that with what it keeps.
_HOLDER_WIDTH, _BOTH_WIDTH = 32, 74
_PATHS_SHOWN = 3


def census_report(capture: CensusCapture, view: View) -> Report:
    """Several processes come in the order of what is wrong with them, and then of their size."""
    groups = groups_by_pid(capture)
    censuses = sorted(capture.censuses, key=lambda each: -each.account.total)
    least = _NOTABLE_SHARE * censuses[0].account.total
    worst = [
        each.pid for each in census_findings(capture)[:1] if each.address or each.bytes > least
    ]
    censuses.sort(key=lambda each: each.pid not in worst)
    opening, advice = verdict(capture, censuses[0], groups[censuses[0].pid])
    sections: list[Section] = []
    if len(censuses) > 1:
        opening += f" That is one of {len(censuses)} processes."
        sections.append(_overview(capture, censuses, groups))
    for index, census in enumerate(censuses[: view.top]):
        heading = str(capture.run.process(census.pid)) if len(censuses) > 1 else None
        sections.append(Facts(list(_facts(census)), heading))
        if index:
            sections.append(Paragraph(verdict(capture, census, groups[census.pid])[0]))
        sections += _tables(census, groups[census.pid], view)
    hidden = (
        f"{format_size(s.bytes)} in {counted(s.count, 'block')}, by {s.rule}"
        for s in capture.suppressed
    )
    rows = [
        *(("Suppressed", each) for each in hidden),
        *run_facts(capture.run)[not capture.run.dropped :],
    ]
    return Report(opening, [*sections, Facts(rows)], advice)


def _overview(
    capture: CensusCapture, censuses: Sequence[Census], groups: dict[int, list[Group]]
) -> Table:
    rows = [("process", "holds", "in use", "free", "lost")]
    for each in censuses:
        account, lost = each.account, Total(None, groups[each.pid]).of(Fate.LOST).bytes
        sizes = (account.total, account.bytes_of(PartKind.USED), account.bytes_of(PartKind.FREE))
        holds, used, free = map(format_size, sizes)
        rows.append(
            (
                str(capture.run.process(each.pid)),
                holds,
                used,
                free,
                format_size(lost) if each.scan else "",
            )
        )
    return Table(rows, "<>>>>")


def _facts(census: Census) -> Iterator[Row]:
    if census.allocators:
        yield "Allocator", describe_allocators(census.allocators)
    if walk := census.walk:
        yield "In use", f"{format_size(walk.used_bytes)} in {counted(walk.used_count, 'block')}"
        yield (
            "Free",
            f"{format_size(walk.free_bytes)} in {counted(len(walk.arenas), 'arena')}; malloc_trim "
            f"would give back {format_size(walk.trimmable_bytes)}",
        )
        yield from (("Corrupt", f"at {each.address:#x}") for each in walk.damage[1:10])
    if scan := census.scan:
        pause = (
            f"longest pause {format_duration(scan.longest_pause)}"
            if scan.longest_pause
            else "no pause"
        )
        yield (
            "Scan",
            f"{format_size(scan.bytes)} in {format_duration(scan.seconds)}"
            + f", {pause}" * (not census.is_core),
        )


def _tables(census: Census, groups: Sequence[Group], view: View) -> Iterator[Section]:
    account, top = census.account, view.top
    shares = [
        (PARTS[p.kind], format_size(p.bytes), f"{p.bytes / (account.total or 1):.0%}")
        for p in account.parts
    ]
    yield Table([("memory", "size", "share"), *shares], "<>>")
    heap = account.bytes_of(PartKind.USED) + account.bytes_of(PartKind.FREE)
    if account.mappings and heap < _SHARE_OUTSIDE * account.total:
        mappings = [
            (
                clip(PurePath(each.name).name or f"at {each.address:#x}", 48),
                format_size(each.bytes),
                PARTS[each.kind],
            )
            for each in account.mappings[:top]
        ]
        yield Table([("mapping", "size", ""), *mappings], "<><")
    if census.walk and len(arenas := census.walk.arenas) > 1:
        ranked = sorted(enumerate(arenas), key=lambda each: -each[1].used - each[1].resident_free)
        rows = [
            (str(n or "main"), *map(format_size, (a.used, a.free, a.resident_free)))
            for n, a in ranked[:top]
        ]
        yield Table([("arena", "in use", "free", "free, resident"), *rows], "<>>>")
    for fate, title in ((Fate.LOST, "lost"), (Fate.UNPROVEN, "no pointer found")):
        if losses := _ranked(by_loss(groups, fate), view):
            rows = [
                (with_parts(each), format_size(each.bytes), f"{each.count:,}") for each in losses
            ]
            yield Table([(title, "size", "blocks"), *rows], "<>>")
    if holders := _ranked(by_holder(groups), view):
        yield from _holders(holders)
    if types := _ranked(by_type(groups), view):
        rows = [
            (type_name(t.key), format_size(t.bytes), f"{t.count:,}", block_size(t.usual_size))
            for t in types
        ]
        yield Table([("type", "size", "blocks", "usually"), *rows], "<>>>")
        samples = [
            (type_name(t.key), ascii(t.groups[0].payload.rstrip("\0")))
            for t in types
            if t.groups[0].payload
        ]
        if samples:
            yield Listing(
                "The start of one block of each:", [Item(": ".join(each)) for each in samples]
            )


def _holders(holders: Sequence[Total[Root]]) -> Iterator[Section]:
    rows = [("kept by", "retains", "shares", "")]
    width = min(_HOLDER_WIDTH, max(len(each.key.name) for each in holders))
    for each in holders:
        retained, shared = (each.of(fate).bytes for fate in (Fate.RETAINED, Fate.SHARED))
        name, what = clip(each.key.name, width), clip(mostly(each.groups), _BOTH_WIDTH - width)
        rows.append((name, format_size(retained), format_size(shared) if shared else "", what))
    yield Table(rows, "<>><")
    paths = []
    for each in holders[:_PATHS_SHOWN]:
        if (largest := max(each.groups, key=lambda group: group.resident)).path:
            steps = map(type_name, (*largest.path, largest.type))
            paths.append(Item(" -> ".join((clip(each.key.name, 60), *steps))))
    if paths:
        yield Listing("Paths to what they mostly keep:", paths)


def _ranked[Key](found: list[Total[Key]], view: View) -> list[Total[Key]]:
    return sorted(found, key=lambda t: -(t.count if view.sort == "count" else t.bytes))[: view.top]

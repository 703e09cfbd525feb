"""The header of a heap report: what was seen, so that "no leak" never looks like "saw nothing"."""

from collections import Counter
from collections.abc import Sequence

from tracer.analysis.accounting import LEAST_GROWTH
from tracer.analysis.callers import blamed_frame
from tracer.analysis.stack_findings import is_telling
from tracer.capture.model.account import AccountChange, PartKind
from tracer.capture.model.heap import HeapActivity, HeapCapture, Holder, Peak, Root, Scan, Source
from tracer.render.caveat_words import describe_caveat
from tracer.render.census_words import PARTS, describe_holder
from tracer.render.run_facts import run_facts
from tracer.render.sections import Row
from tracer.render.stack_text import describe_frame
from tracer.render.text import join_words
from tracer.render.words import describe_allocators, describe_ending
from tracer.units import counted, format_change, format_duration, format_size

UNITS = {Source.MMAP: "range", Source.FAULTS: "page", Source.GO: "object"}
# A peak is worth a mention if it is this much above the end.
_NOTABLE_PEAK = 1.1
_NOTABLE_BYTES = 2**20
_DOUBTS_SHOWN, _HOLDERS_NAMED = 3, 2
_PARTS_NAMED, _LEAST_PART_SHARE = 3, 0.05


def blocks(size: int, count: int, unit: str = "block") -> str:
    return f"{format_size(size)} in {counted(count, unit)}"


def amount(holders: Sequence[Holder]) -> str:
    unit = UNITS.get(holders[0].source, "block") if holders else "block"
    return blocks(sum(each.bytes for each in holders), sum(each.count for each in holders), unit)


def caller_of(holder: Holder) -> str:
    frame = blamed_frame(holder)
    return describe_frame(frame) if frame else "a stack that was dropped"


def process_facts(
    capture: HeapCapture, activity: HeapActivity, *, is_brief: bool = False
) -> list[Row]:
    """With `is_brief`, what would tell the reader nothing new is left out."""
    process, share = (
        capture.run.process(activity.pid),
        activity.cost_seconds / (capture.run.duration or 1),
    )
    ending = process.ending and describe_ending(process.ending)
    if activity.before_exec:
        ending = "called exec"
    when = "" if activity.ended_at is None else f" after {format_duration(activity.ended_at)}"
    rows = [("Process", f"{process} {ending}{when}")] if ending else []
    rows.append(("Allocator", describe_allocators(activity.allocators)))
    if activity.allocations is not None and activity.frees is not None:
        calls = f"{counted(activity.allocations, 'allocation')}, {counted(activity.frees, 'free')}"
        rows.append(("Calls", calls + (" reached the probes" if capture.sample else "")))
    if activity.cost_seconds:
        rows.append(
            (
                "Cost",
                f"about {format_duration(activity.cost_seconds)} in probes, {share:.1%} of a CPU",
            )
        )
    if activity.scan:
        rows.append(("Scan", _scan(activity.scan)))
    elif activity.not_scanned:
        rows.append(("Scan", f"none, because {describe_caveat(activity.not_scanned)}"))
    rows += [("Not seen", describe_caveat(each)) for each in activity.unseen]
    held = activity.history[-1].heap_bytes if activity.history else 0
    if (peak := activity.peak) and not (
        is_brief and peak.bytes < _NOTABLE_PEAK * held + _NOTABLE_BYTES
    ):
        rows.append(("Peak", _peak(peak, held)))
    if activity.account:
        rows.append(account_row(activity.account))
    elif len(activity.history) > 1:
        first, last = (format_size(activity.history[at].resident.rss) for at in (0, -1))
        rows.append(("Memory", f"{first} to {last}"))
    rows += _before(capture, activity.pid)
    if activity.young_count and not (is_brief and activity.young_bytes < _NOTABLE_BYTES):
        young = blocks(activity.young_bytes, activity.young_count)
        rows.append(
            ("Left out", f"{young} younger than {format_duration(capture.older)} (--older)")
        )
    return rows


def shared_facts(capture: HeapCapture) -> list[Row]:
    rows = [("Sampled", f"once in {format_size(capture.sample)} allocated, on average")] * bool(
        capture.sample
    )
    if capture.min_size or capture.max_size is not None:
        limits = {"at least": capture.min_size, "at most": capture.max_size}
        sizes = [
            f"{bound} {format_size(size)}" for bound, size in limits.items() if size is not None
        ]
        rows.append(("Filter", f"only blocks of {join_words(sizes)}"))
    rows += [
        ("Suppressed", f"{blocks(each.bytes, each.count)} by {each.rule}")
        for each in capture.suppressed
    ]
    if cut := [holder for holder in capture.holders if holder.stack.cut]:
        rows.append(("Cut", f"{counted(len(cut), 'stack')}, with {amount(cut)}"))
    return rows + run_facts(capture.run)


def _scan(scan: Scan) -> str:
    pause = (
        f"longest pause {format_duration(scan.longest_pause)}" if scan.longest_pause else "no pause"
    )
    text = f"{format_size(scan.bytes)} in {format_duration(scan.seconds)}, {pause}"
    if not scan.is_exact:
        text += ". It ran on meanwhile; --pause gives an exact scan"
    if scan.is_lower_bound:
        text += ". Lost bytes are a lower bound: stale pointers could not be told from live ones"
    if scan.doubts:
        doubts = join_words([describe_caveat(each) for each in scan.doubts[:_DOUBTS_SHOWN]])
        text += f". Blocks with no pointer are not called lost, because {doubts}"
    return text


def _peak(peak: Peak, held: int) -> str:
    text = f"{format_size(peak.bytes)} after {format_duration(peak.time)}"
    if peak.bytes > _NOTABLE_PEAK * held and peak.holders:
        text += f", {format_size(peak.holders[0].bytes)} of it from {caller_of(peak.holders[0])}"
    return text


def _before(capture: HeapCapture, pid: int) -> list[Row]:
    """Tells what was lost or kept before the trace."""
    old = [each for each in capture.untraced if each.is_old and each.pid == pid]
    lost, kept = sum(each.lost_bytes or 0 for each in old), Counter[Root]()
    for each in old:
        if each.held_by and is_telling(each.held_by):
            kept[each.held_by] += each.bytes
    parts = [f"{format_size(lost)} was lost"] * bool(lost)
    parts += (
        f"{describe_holder(root)} kept {format_size(size)}"
        for root, size in kept.most_common(_HOLDERS_NAMED)
        if size >= _NOTABLE_BYTES
    )
    return [("Before", join_words(parts))] if parts else []


def family_row(capture: HeapCapture) -> Row:
    calls = sum(each.allocations or 0 for each in capture.activity)
    scanned = counted(sum(bool(each.scan) for each in capture.activity), "scan")
    count = counted(len({each.pid for each in capture.activity}), "process", "processes")
    return "Traced", f"{count}, with {counted(calls, 'allocation')} and {scanned}"


def account_row(account: AccountChange) -> Row:
    first, last = account.first.total, account.last.total
    text = f"{format_size(first)} to {format_size(last)}" if first else format_size(last)
    changes = sorted(((account.of(each), each) for each in PartKind), key=lambda e: -abs(e[0]))
    least = max(LEAST_GROWTH, _LEAST_PART_SHARE * abs(changes[0][0]))
    parts = [
        f"{(format_change if first else format_size)(size)} {PARTS[kind]}"
        for size, kind in changes[:_PARTS_NAMED]
        if abs(size) >= least
    ]
    return "Memory", text + (f": {'; '.join(parts)}" if parts else "")

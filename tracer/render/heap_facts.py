"""The header of a heap report: what was seen, so that "no leak" never looks like "saw nothing"."""

from collections.abc import Sequence

from tracer.analysis.callers import caller_index
from tracer.capture.model.heap import HeapActivity, HeapCapture, Holder, Peak, Scan, Source
from tracer.render.caveat_words import describe_caveat
from tracer.render.run_facts import run_facts
from tracer.render.sections import Row
from tracer.render.stack_text import describe_frame
from tracer.render.text import join_words
from tracer.render.words import describe_allocators, describe_ending
from tracer.units import counted, format_change, format_duration, format_size

_UNITS = {Source.MMAP: "range", Source.FAULTS: "page", Source.GO: "object"}
# A peak is worth a mention if it is this much above the end.
_NOTABLE_PEAK = 1.1
_DOUBTS_SHOWN = 3


def blocks(size: int, count: int, unit: str = "block") -> str:
    return f"{format_size(size)} in {counted(count, unit)}"


def amount(holders: Sequence[Holder]) -> str:
    unit = _UNITS.get(holders[0].source, "block") if holders else "block"
    return blocks(sum(each.bytes for each in holders), sum(each.count for each in holders), unit)


def caller_of(holder: Holder) -> str:
    frames = holder.stack.frames
    return (
        describe_frame(frames[caller_index(holder.stack)]) if frames else "a stack that was dropped"
    )


def process_facts(
    capture: HeapCapture, activity: HeapActivity, holders: Sequence[Holder]
) -> list[Row]:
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
    held = activity.young_bytes + sum(each.bytes for each in holders if each.source != Source.MMAP)
    if activity.peak:
        rows.append(("Peak", _peak(activity.peak, held)))
    if len(activity.history) > 1:
        rows.append(("RSS", _rss(activity, holders)))
    if activity.young_count:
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


def _rss(activity: HeapActivity, holders: Sequence[Holder]) -> str:
    first, last = activity.history[0], activity.history[-1]
    growth = last.resident.rss - first.resident.rss
    text = f"{format_size(first.resident.rss)} to {format_size(last.resident.rss)}"
    if growth <= 0:
        return text
    mapped = sum(each.resident_bytes or 0 for each in holders)
    anonymous = last.resident.anonymous - first.resident.anonymous
    explained = max(0, min(anonymous, last.heap_bytes - first.heap_bytes + mapped))
    elsewhere = {
        "in mapped files": last.resident.file - first.resident.file,
        "in shared memory": last.resident.shared - first.resident.shared,
        "in the allocator's overhead and free space, or in older memory touched now": anonymous
        - explained,
    }
    rest = [
        f"{format_change(size)} {place}"
        for place, size in elsewhere.items()
        if abs(size) * 20 > growth
    ]
    text += f". The stacks explain {format_size(explained)} of that growth"
    return text + (f"; the rest is {join_words(rest)}" if rest else "")

"""The report of `leaks`, as text."""

from collections import defaultdict
from collections.abc import Sequence

from tracer.analysis.callers import caller_index
from tracer.capture.model.heap import HeapCapture, Holder, Source
from tracer.render.heap_facts import amount, blocks, caller_of, process_facts, shared_facts
from tracer.render.heap_verdict import advice, verdict
from tracer.render.sections import Facts, Paragraph, RankedStack, Report, Section
from tracer.render.stack_text import frame_name
from tracer.render.view import View, ranked
from tracer.render.words import describe_root
from tracer.units import counted, format_change, format_size

_MAPPINGS_SHOWN = 3


def heap_report(capture: HeapCapture, view: View) -> Report:
    holders = ranked(capture.holders, view)
    by_pid: dict[tuple[int, int | None], list[Holder]] = defaultdict(list)
    for holder in holders:
        by_pid[holder.pid, holder.before_exec].append(holder)
    # The process with the weightiest finding comes first.
    order = {pid: index for index, pid in enumerate(by_pid)}
    activities = sorted(
        capture.activity, key=lambda each: order.get((each.pid, each.before_exec), len(order))
    )

    sections: list[Section] = []
    is_single = len(activities) == 1
    if not is_single:
        sections.append(Facts(shared_facts(capture)))
    for activity in activities:
        own = by_pid[activity.pid, activity.before_exec]
        rows = process_facts(capture, activity, own)
        part = f", before exec {activity.before_exec}" if activity.before_exec else ""
        if is_single:
            sections.append(Facts([*rows, *shared_facts(capture)]))
        else:
            sections.append(Facts(rows, f"{capture.run.process(activity.pid)}{part}"))
        sections += holder_entries([each for each in own if each.source != Source.MMAP], view.top)
        if mappings := [each for each in own if each.source == Source.MMAP]:
            sections.append(
                Paragraph("Anonymous mappings, apart from the heap, by what is resident:")
            )
            sections += holder_entries(mappings, min(view.top, max(_MAPPINGS_SHOWN, view.top // 3)))
    return Report(verdict(capture, holders), sections, advice(capture, holders))


def holder_entries(holders: Sequence[Holder], top: int) -> list[Section]:
    sections: list[Section] = [_entry(rank, holder) for rank, holder in enumerate(holders[:top], 1)]
    if rest := holders[top:]:
        left_out = f"{counted(len(rest), 'smaller stack')} with {amount(rest)}"
        sections.append(Paragraph(f"{left_out} not shown: raise --top to see more."))
    return sections


def _entry(rank: int, holder: Holder) -> RankedStack:
    frames, caller = holder.stack.frames, caller_index(holder.stack)
    title = f"{holder.verdict.upper()}  {amount([holder])}"
    if holder.lost_count:
        title = f"LOST  {blocks(holder.lost_bytes or 0, holder.lost_count)}"
    if frames:
        title += f" from {caller_of(holder)}"
    if through := frame_name(frames[caller - 1], 40) if caller else _function(holder.allocated_by):
        title += f", by {through}"
    listed = [
        f"block {block.address:#x}: {counted(block.size, 'byte')}, {block.age:.1f} s old"
        for block in holder.blocks
    ]
    return RankedStack(rank, title, " ".join(_details(holder)), holder.stack, listed)


def _function(symbol: str | None) -> str | None:
    return "operator new" if symbol and symbol.startswith(("_Znw", "_Zna")) else symbol


def _details(holder: Holder) -> list[str]:
    details = []
    if holder.error_bytes is not None:
        details.append(f"Sampled: an estimate, give or take {format_size(holder.error_bytes)}.")
    if holder.before_exec:
        details.append("An exec freed it.")
    if holder.growth_bytes:
        details.append(f"{format_change(holder.growth_bytes)} during the trace.")
    if holder.resident_bytes is not None:
        details.append(f"{format_size(holder.resident_bytes)} of it is resident.")
    if holder.indirect_bytes:
        details.append(
            f"{format_size(holder.indirect_bytes)} of it is lost only with other lost blocks."
        )
    if holder.unproven_count:
        unproven = blocks(holder.unproven_bytes, holder.unproven_count)
        details.append(f"No pointer was found to {unproven}.")
    if holder.bytes_per_hour:
        details.append(f"It grows by {format_size(holder.bytes_per_hour)} an hour.")
    root = holder.held_by and describe_root(holder.held_by)
    if holder.lost_count and holder.lost_count < holder.count:
        kept = blocks(holder.bytes - (holder.lost_bytes or 0), holder.count - holder.lost_count)
        details.append(f"Another {kept} is kept{f' by {root}' if root else ''}.")
    elif root:
        details.append(f"Kept by {root}.")
    return details

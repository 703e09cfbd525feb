"""The report of `leaks`, as text."""

from collections.abc import Sequence

from tracer.capture.callers import caller_index
from tracer.capture.heap import HeapActivity, HeapCapture, Holder
from tracer.render.stack_text import describe_frame, frame_name, stack_lines
from tracer.render.text import document, facts, join_words, paragraph, run_facts, subject_of
from tracer.render.view import View, ranked
from tracer.units import counted, format_duration, format_size


def heap_report(capture: HeapCapture, view: View) -> str:
    holders = ranked(capture.holders, view)
    shown, rest = holders[: view.top], holders[view.top :]
    return document(
        [
            paragraph(_headline(capture)),
            facts(_header(capture)),
            *(_entry(capture, rank, holder) for rank, holder in enumerate(shown, 1)),
            paragraph(
                f"{counted(len(rest), 'smaller stack')} with {_amount(rest)} not shown: "
                "raise --top to see more."
            )
            if rest
            else [],
            paragraph(f"Next: {_advice(capture, shown)}"),
        ]
    )


def _amount(holders: Sequence[Holder]) -> str:
    size, count = sum(each.bytes for each in holders), sum(each.count for each in holders)
    return f"{format_size(size)} in {counted(count, 'block')}"


def _headline(capture: HeapCapture) -> str:
    subject, span = subject_of(capture.run), format_duration(capture.run.duration)
    if not any(each.allocations for each in capture.activity):
        return f"Saw no allocation by {subject} in {span}, so this says nothing about leaks."
    if not capture.holders:
        return f"Nothing that {subject} allocated in {span} is still held."
    return f"Of what {subject} allocated in {span}, {_amount(capture.holders)} is still held."


def _header(capture: HeapCapture) -> list[tuple[str, str]]:
    rows = []
    for activity in capture.activity:
        process = capture.run.process(activity.pid)
        if len(capture.activity) > 1 or process.ending:
            rows.append(("Process", f"{process} {process.ending or ''}"))
        rows += _activity_facts(capture, activity)
    if capture.min_size or capture.max_size is not None:
        limits = {"at least": capture.min_size, "at most": capture.max_size}
        sizes = [
            f"{bound} {format_size(size)}" for bound, size in limits.items() if size is not None
        ]
        rows.append(("Filter", f"only blocks of {join_words(sizes)}"))
    if cut := [holder for holder in capture.holders if holder.stack.cut]:
        rows.append(("Cut", f"{counted(len(cut), 'stack')}, with {_amount(cut)}"))
    return rows + run_facts(capture.run)


def _activity_facts(capture: HeapCapture, activity: HeapActivity) -> list[tuple[str, str]]:
    share = activity.cost_seconds / (capture.run.duration or 1)
    rows = [
        ("Allocator", activity.allocator),
        (
            "Calls",
            f"{counted(activity.allocations, 'allocation')}, {counted(activity.frees, 'free')}",
        ),
        (
            "Cost",
            f"about {format_duration(activity.cost_seconds)} of its time, {share:.1%} of a CPU",
        ),
    ]
    if activity.young_count:
        young = f"{format_size(activity.young_bytes)} in {counted(activity.young_count, 'block')}"
        rows.append(
            ("Left out", f"{young} younger than {format_duration(capture.older)} (--older)")
        )
    return rows


def _entry(capture: HeapCapture, rank: int, holder: Holder) -> list[str]:
    frames, caller = holder.stack.frames, caller_index(holder.stack)
    title = _amount([holder])
    if frames:
        title += f" from {describe_frame(frames[caller])}"
    if through := frame_name(frames[caller - 1], 40) if caller else holder.allocated_by:
        title += f", by {through}"
    if len(capture.activity) > 1:
        title += f", in {capture.run.process(holder.pid)}"
    lines = [*paragraph(title, "    ", f"{rank:2}. "), *stack_lines(holder.stack, " " * 6)]
    lines += [
        f"    block {block.address:#x}: {counted(block.size, 'byte')}, {block.age:.1f} s old"
        for block in holder.blocks
    ]
    return lines


def _advice(capture: HeapCapture, shown: Sequence[Holder]) -> str:
    if capture.overloaded:
        return "trace at a quieter time, or accept the cost with --max-overhead off."
    if not any(each.allocations for each in capture.activity):
        return (
            "trace while the process is doing work. If it has its own allocator, name it with -O."
        )
    if not shown or not shown[0].stack.frames:
        return "trace for longer, while the process does the work that makes it grow."
    frames = shown[0].stack.frames
    caller = describe_frame(frames[caller_index(shown[0].stack)])
    return f"trace for longer. If the first stack keeps growing, look at {caller}."

"""The report of `diff`, as text."""

import math

from tracer.capture.diff import Change, Diff
from tracer.capture.run import Run
from tracer.render.stack_text import describe_frame, frame_name, stack_lines
from tracer.render.text import describe_drops, document, facts, paragraph, subject_of, table
from tracer.render.view import View
from tracer.units import counted, format_change, format_duration, format_size

_LARGEST_SHARE_SHOWN = 10


def diff_report(diff: Diff, view: View) -> str:
    callers = diff.by_caller()
    changes = [change for change in diff.changes if diff.amount(change)]
    kinds = [
        (_amount(diff, diff.between(p.start, p.now)), p.kind, p.name)
        for p in diff.footprints
        if p.start != p.now
    ]
    functions = [(_amount(diff, size), frame_name(change.caller, 76)) for change, size in callers]
    rest = len(changes) - view.top
    return document(
        [
            paragraph(diff_verdict(diff, callers)),
            facts(
                [("Old", _side(diff.old, diff.old_bytes)), ("New", _side(diff.new, diff.new_bytes))]
            ),
            table([("change", "memory", "process"), *kinds[: view.top]], "><<") if kinds else [],
            table([("change", "function"), *functions[: view.top]], "><") if functions else [],
            *(_entry(diff, rank, change) for rank, change in enumerate(changes[: view.top], 1)),
            paragraph(f"{counted(rest, 'smaller change')} not shown: raise --top to see more.")
            if rest > 0
            else [],
            paragraph(f"Next: {_advice(diff, callers)}"),
        ]
    )


def diff_verdict(diff: Diff, callers: list[tuple[Change, float]]) -> str:
    if not diff.total:
        return "Both hold the same amount" + (
            ", in different places." if callers else ": nothing changed."
        )
    direction = "more" if diff.total > 0 else "less"
    share = f" ({diff.share:+.1%})" if diff.share < _LARGEST_SHARE_SHOWN else ""
    if diff.per:
        text = f"Each unit of work costs {_bytes(abs(diff.total))} {direction}{share}"
    else:
        text = f"The new capture holds {format_size(abs(diff.total))} {direction}{share}"
    if leader := _leader(diff, callers):
        change, size = leader
        part = "" if math.isclose(size, diff.total) else f"{_amount(diff, size)} of it "
        return f"{text}, {part}in {describe_frame(change.caller)}."
    if diff.footprints:
        return (
            f"{text}, the most in the {diff.footprints[0].kind} memory of "
            f"{diff.footprints[0].name}."
        )
    return f"{text}."


def _leader(diff: Diff, callers: list[tuple[Change, float]]) -> tuple[Change, float] | None:
    """The function that moved the most in the direction of the total."""
    return next((each for each in callers if each[1] * diff.total > 0), None)


def _bytes(size: float) -> str:
    return f"{size:,.0f} bytes" if size >= 10 else f"{size:.2g} bytes"


def _amount(diff: Diff, size: float) -> str:
    return f"{'+' if size > 0 else '-'}{_bytes(abs(size))}" if diff.per else format_change(size)


def _side(run: Run, size: int) -> str:
    text = f"{format_size(size)} in {subject_of(run)}"
    if run.host.name:
        text += f" on {run.host.name}, traced for {format_duration(run.duration)}"
    return text + (f"; it dropped {describe_drops(run.dropped)}" if run.dropped else "")


def _entry(diff: Diff, rank: int, change: Change) -> list[str]:
    each = " a unit" if diff.per else ""
    title = f"{_amount(diff, diff.amount(change))}{each} from {describe_frame(change.caller)}"
    sizes = f"{format_size(change.old_bytes)} to {format_size(change.new_bytes)}"
    return [
        *paragraph(title, "    ", f"{rank:2}. "),
        f"    {sizes}, {change.old_count:,} to {counted(change.new_count, 'block')}",
        *stack_lines(change.holder.stack, " " * 6),
    ]


def _advice(diff: Diff, callers: list[tuple[Change, float]]) -> str:
    if diff.total <= 0:
        return "there is no regression to look for."
    if leader := _leader(diff, callers):
        return (
            f"look at what changed in {describe_frame(leader[0].caller)}, or in how often it is "
            "called."
        )
    return "capture both with `memtrace leaks -w`, to put the change on a function."

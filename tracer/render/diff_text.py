"""The report of `diff`, as text."""

import math

from tracer.analysis.diff import Change, Diff
from tracer.capture.model.run import Run
from tracer.render.run_facts import describe_drops, qualifier_of, subject_of
from tracer.render.sections import Facts, Paragraph, RankedStack, Report, Section, Table
from tracer.render.stack_text import describe_frame, frame_name
from tracer.render.view import View
from tracer.units import counted, format_change, format_duration, format_size

_LARGEST_SHARE_SHOWN = 10
_SAME_RATE = 0.1


def diff_report(diff: Diff, view: View) -> Report:
    callers = diff.by_caller()
    changes = [change for change in diff.changes if diff.amount(change)]
    kinds = [
        (describe_change(diff, diff.between(p.start, p.now)), p.kind.value, p.name)
        for p in diff.footprints
        if p.start != p.now
    ]
    functions = [
        (describe_change(diff, size), frame_name(change.caller, 76)) for change, size in callers
    ]
    sections: list[Section] = [
        Facts([("Old", _side(diff.old, diff.old_bytes)), ("New", _side(diff.new, diff.new_bytes))])
    ]
    if kinds:
        sections.append(Table([("change", "memory", "process"), *kinds[: view.top]], "><<"))
    if functions:
        sections.append(Table([("change", "function"), *functions[: view.top]], "><"))
    sections += (_entry(diff, rank, change) for rank, change in enumerate(changes[: view.top], 1))
    if (rest := len(changes) - view.top) > 0:
        sections.append(
            Paragraph(f"{counted(rest, 'smaller change')} not shown: raise --top to see more.")
        )
    return Report(
        diff_verdict(diff, callers),
        sections,
        _advice(diff, callers),
        qualifier_of(diff.old, diff.new),
    )


def describe_total(diff: Diff) -> str:
    """Returns the start of a sentence, for a total that has changed."""
    direction = "more" if diff.total > 0 else "less"
    share = f" ({diff.share:+.1%})" if diff.share < _LARGEST_SHARE_SHOWN else ""
    if diff.per:
        return f"Each unit of work costs {_bytes(abs(diff.total))} {direction}{share}"
    return f"The new capture holds {format_size(abs(diff.total))} {direction}{share}"


def diff_verdict(diff: Diff, callers: list[tuple[Change, float]]) -> str:
    if not diff.common_seconds:
        return _change(diff, callers)
    span = format_duration(diff.common_seconds)
    note = f"The traces differ in length, so what piles up is counted for {span} of each."
    if _is_only_length(diff):
        return f"Both grow at about the same rate ({diff.share:+.1%}). {note}"
    return f"{_change(diff, callers)} {note}"


def _is_only_length(diff: Diff) -> bool:
    return bool(diff.common_seconds) and abs(diff.share) < _SAME_RATE


def _change(diff: Diff, callers: list[tuple[Change, float]]) -> str:
    if not diff.total:
        return "Both hold the same amount" + (
            ", in different places." if callers else ": nothing changed."
        )
    text = describe_total(diff)
    if leader := _leader(diff, callers):
        change, size = leader
        part = "" if math.isclose(size, diff.total) else f"{describe_change(diff, size)} of it "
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


def describe_change(diff: Diff, size: float) -> str:
    return f"{'+' if size > 0 else '-'}{_bytes(abs(size))}" if diff.per else format_change(size)


def _side(run: Run, size: int) -> str:
    text = f"{format_size(size)} in {subject_of(run)}"
    if run.host.name:
        text += f" on {run.host.name}, traced for {format_duration(run.duration)}"
    return text + (f"; it dropped {describe_drops(run.dropped)}" if run.dropped else "")


def _entry(diff: Diff, rank: int, change: Change) -> RankedStack:
    each = " a unit" if diff.per else ""
    title = (
        f"{describe_change(diff, diff.amount(change))}{each} from {describe_frame(change.caller)}"
    )
    sizes = f"{format_size(change.old_bytes)} to {format_size(change.new_bytes)}"
    details = f"{sizes}, {change.old_count:,} to {counted(change.new_count, 'block')}"
    return RankedStack(rank, title, details, change.holder.stack)


def _advice(diff: Diff, callers: list[tuple[Change, float]]) -> str:
    if diff.total <= 0 or _is_only_length(diff):
        return "there is no regression to look for."
    if leader := _leader(diff, callers):
        return (
            f"look at what changed in {describe_frame(leader[0].caller)}, or in how often it is "
            "called."
        )
    return "capture both with `memtrace leaks -w`, to put the change on a function."

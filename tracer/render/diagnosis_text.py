"""What the reports of `leaks` and `rss` share: their opening, and their findings' evidence."""

import math
from collections.abc import Iterator, Sequence

from tracer.analysis.accounting import LEAST_GROWTH, is_managed
from tracer.analysis.diagnosis import Diagnosis, Subject
from tracer.analysis.finding import Cause, Finding
from tracer.capture.model.account import Growth, PartKind
from tracer.capture.model.caveats import CaveatKind
from tracer.capture.model.heap import Holder, Source
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Stack
from tracer.render.finding_words import finding_clause, finding_sentences
from tracer.render.heap_facts import UNITS, blocks, caller_of
from tracer.render.holder_text import holder_entry_of, origin_of
from tracer.render.sections import Paragraph, RankedStack, Section
from tracer.render.view import View
from tracer.render.words import describe_root
from tracer.units import counted, format_duration, format_size

# A later finding is in the opening if it is a loss, or this much of the first.
_NOTABLE_SHARE = 0.2
# A command that memtrace launches takes this much just to start.
_STARTING_BYTES = 2**21
_LEVEL_SHARE = 0.25
# With no -T: how many stacks that are no finding are listed, and from what size.
_OTHERS_LISTED, _LEAST_OTHER_BYTES = 3, 2**20
_LABELS = {Cause.LOST: "LOST", Cause.FRAGMENTATION: "PINNING"}


def findings_opening(diagnosis: Diagnosis, run: Run, *, is_lower_bound: bool = False) -> list[str]:
    first, *rest = diagnosis.findings
    sentences = [finding_sentences(first, run, is_lower_bound=is_lower_bound)]
    least, has_loss = _NOTABLE_SHARE * first.bytes, first.cause == Cause.LOST
    second = next((e for e in rest if e.cause == Cause.LOST and not has_loss), None)
    named = [each for each in rest[:1] if each.bytes >= least and each is not second]
    named += [second] if second else []
    sentences += (finding_clause(each, run) for each in named)
    if more := len(rest) - len(named):
        sentences.append(f"{counted(more, 'smaller finding follows', 'smaller findings follow')}.")
    return sentences


def busy_children(run: Run) -> str | None:
    for gap in run.gaps:
        if gap.kind == CaveatKind.BUSY_CHILDREN:
            count, seconds, growth = (*gap.figures, 0, 0, 0)[:3]
            grew = f" and grew by {format_size(growth)}" * (growth >= LEAST_GROWTH)
            return (
                f"{gap.process} leaves its work to {counted(int(count), 'child', 'children')}, "
                f"which took {format_duration(seconds)} of CPU time{grew}: -f includes "
                f"{'it' if count == 1 else 'them'}."
            )
    return None


def rise_without_finding(diagnosis: Diagnosis, run: Run) -> str | None:
    """Returns a sentence for a process that has grown, but does not keep growing."""
    grown = [
        (each.account.private, each, each.account)
        for each in diagnosis.subjects
        if each.account and each.account.private
        if each.account.first.total or _has_more_than_started(each, each.account.private)
    ]
    if not grown:
        return None
    growth, subject, account = max(grown, key=lambda each: (each[1].is_judged, each[0].bytes))
    new = (
        each
        for each in subject.holders
        if each.stack.frames and not (each.is_old or each.replaced_bytes)
    )
    most = max(new, key=lambda each: each.added_bytes, default=None)
    text = f"{run.process(subject.pid)} grew by {format_size(growth.bytes)}"
    if most and 2 * most.added_bytes >= growth.bytes and not is_managed(most, account.managed):
        how = "first touched by" if most.source == Source.FAULTS else "from"
        text += f", the most {how} {caller_of(most)}"
    elif account.of(PartKind.FREE) > growth.bytes / 2:
        text += ", most of which it has freed again"
    if not subject.is_judged:
        span = format_duration(subject.seconds)
        return f"{text}. {span} is too short to tell whether that goes on."
    if growth.is_ongoing:
        return f"{text}, and goes on, by what is left out or is too small for a finding."
    if growth.level_seconds >= _LEVEL_SHARE * subject.seconds:
        return f"{text}, and then hardly at all for {format_duration(growth.level_seconds)}."
    return f"{text}. Only a longer trace can tell whether that goes on."


def _has_more_than_started(subject: Subject, growth: Growth) -> bool:
    """A command that was launched grows from nothing, and a short one is over by now."""
    return growth.bytes >= _STARTING_BYTES and (subject.is_judged or not subject.has_ended)


def evidence(
    diagnosis: Diagnosis, run: Run, holders: Sequence[Holder], view: View
) -> Iterator[Section]:
    """Yields an entry for each finding, and then for the other stacks that a reader may want."""
    findings = diagnosis.findings
    if view.sort == "count":
        findings = sorted(findings, key=lambda each: -(each.count or 0))
    # The opening has all there is to say of a first finding with no stack.
    listed = [
        each for each in findings[: view.top] if each.stack or each is not diagnosis.findings[0]
    ]
    for rank, each in enumerate(listed, 1):
        if each.stack:
            yield _entry(rank, each, run)
        else:
            yield RankedStack(rank, finding_sentences(each, run), "", Stack(()))
    if (more := len(findings) - view.top) > 0:
        yield Paragraph(f"{counted(more, 'smaller finding')} not shown. --top N lists stacks.")
    used = {id(holder) for each in findings for holder in each.holders}
    others = [each for each in holders if id(each) not in used]
    shown = others[: max(0, view.top - len(findings))]
    if diagnosis.is_judged or findings:
        managed = {each.pid: each.account.managed for each in diagnosis.subjects if each.account}
        large = (each for each in others if not is_managed(each, managed.get(each.pid)))
        large = (each for each in large if each.unproven_count or _size(each) >= _LEAST_OTHER_BYTES)
        shown = sorted(large, key=lambda each: -_size(each))[:_OTHERS_LISTED]
    for rank, holder in enumerate(shown, len(listed) + 1):
        yield holder_entry_of(rank, holder, is_judged=diagnosis.is_judged)
    if left := len(others) - len(shown):
        yield Paragraph(
            f"Not shown: {counted(left, 'stack')} with no finding. --top N lists stacks."
        )


def _size(holder: Holder) -> int:
    return holder.weight if holder.source == Source.GO else holder.added_bytes


def _entry(rank: int, finding: Finding, run: Run) -> RankedStack:
    lead, count = finding.holders[0], finding.count
    if finding.cause == Cause.LOST:
        count = sum(each.lost_count or 0 for each in finding.holders)
    size = format_size(finding.bytes)
    amount = blocks(finding.bytes, count, UNITS.get(lead.source, "block")) if count else size
    details = []
    if len(run.processes) > 1:
        others = f" and {counted(len(finding.other_pids), 'other')}" * bool(finding.other_pids)
        details.append(f"In {run.process(finding.pid)}{others}.")
    if (stacks := len({id(each.stack) for each in finding.holders})) > 1:
        details.append(f"{stacks:,} stacks in all, led by this one.")
    if lead.source == Source.CENSUS and not lead.is_first_touch:
        details.append("Found by a census. This stack makes blocks of that type and size.")
    if lead.error_bytes is not None:
        error = math.hypot(*(each.error_bytes or 0 for each in finding.holders))
        details.append(f"Sampled: an estimate, give or take {format_size(error)}.")
    if finding.bytes_per_hour:
        details.append(f"It grows by {format_size(finding.bytes_per_hour)} an hour.")
    if finding.held_by:
        details.append(f"Kept by {describe_root(finding.held_by)}.")
    title = f"{_LABELS.get(finding.cause, 'GROWING')}  {amount}{origin_of(lead)}"
    return RankedStack(rank, title, " ".join(details), lead.stack)

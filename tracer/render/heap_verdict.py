"""The first and the last sentence of a heap report. Both take the holders in their ranked order."""

import re
from collections.abc import Sequence

from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import HeapCapture, Holder, Source, Verdict
from tracer.render.caveat_words import describe_caveat
from tracer.render.heap_facts import amount, blocks, caller_of
from tracer.render.run_facts import endings, subject_of
from tracer.render.words import describe_root
from tracer.units import counted, format_duration, format_size


def verdict(capture: HeapCapture, holders: Sequence[Holder]) -> str:
    problems = [
        f"The Go heap of {capture.run.process(each.pid)} cannot be read, because "
        f"{describe_caveat(each.go_problem)}. "
        "What follows is its C heap alone."
        for each in capture.activity
        if each.go_problem
    ]
    if capture.overloaded:
        span = format_duration(capture.run.duration)
        problems.insert(
            0, f"Tracing was cut short after {span}, because it slowed the target down too much."
        )
    if any(each.not_scanned == Caveat(CaveatKind.SCAN_INTERRUPTED) for each in capture.activity):
        problems.append("The scan for lost memory was interrupted.")
    if unseen := [reason for each in capture.activity for reason in each.unseen]:
        problems.append(f"This report is incomplete, because {describe_caveat(unseen[0])}.")
    findings = _findings(capture, holders)
    # A process's name keeps its case.
    findings = re.sub(r"^the (?=\d+ processes)", "The ", findings)
    sentences = [*problems, findings, *endings(capture.run)]
    if freed := [each for each in holders if each.before_exec and each.source != Source.MMAP]:
        who = capture.run.process(freed[0].pid) if len(capture.run.processes) > 1 else "It"
        sentences.append(
            f"{who} called exec, which freed {amount(freed)}. The report covers those too."
        )
    if any(each.error_bytes is not None for each in holders):
        sentences.append("The figures are sampled estimates.")
    if children := sum(each.untraced_children for each in capture.activity):
        sentences.append(
            f"That leaves out {counted(children, 'child', 'children')}: -f traces those."
        )
    return " ".join(sentences)


def _findings(capture: HeapCapture, holders: Sequence[Holder]) -> str:
    subject, span = subject_of(capture.run), format_duration(capture.run.duration)
    young = sum(each.young_lost_count for each in capture.activity)
    young_loss = (
        f"{subject} lost {'at least ' * bool(capture.sample)}{counted(young, 'block')} in the "
        f"last {format_duration(capture.older)} of the trace, which --older leaves out."
    )
    if young and not holders:
        return young_loss
    if not holders:
        if not capture.run.host.name:
            return f"{subject} has nothing in use."
        if not any(each.allocations for each in capture.activity):
            if capture.unlisted_children:
                children = counted(capture.unlisted_children, "child", "children")
                return f"{subject} allocated nothing in {span}, and {children} ended with no loss."
            return f"Saw no allocation by {subject} in {span}, so this says nothing about leaks."
        return f"Nothing that {subject} allocated in {span} is still held{_but_for(capture)}."

    heap = [each for each in holders if each.source != Source.MMAP] or holders
    lost = [each for each in holders if each.lost_count]
    growing = [each for each in holders if each.verdict == Verdict.GROWING]
    is_lower_bound = any(each.scan and each.scan.is_lower_bound for each in capture.activity)
    sentences = []
    if lost:
        least = "at least " * is_lower_bound
        total = blocks(sum(e.lost_bytes or 0 for e in lost), sum(e.lost_count or 0 for e in lost))
        rate = _rate(lost, " That grows by {} an hour.")
        sentences.append(
            f"{subject} lost {least}{total} in {span}, {_whence(capture, lost)}.{rate}"
        )
    elif unproven := [each for each in holders if each.unproven_count]:
        total = blocks(
            sum(e.unproven_bytes for e in unproven), sum(e.unproven_count for e in unproven)
        )
        doubts = (
            describe_caveat(doubt)
            for each in capture.activity
            if each.scan
            for doubt in each.scan.doubts
        )
        sentences.append(
            f"No pointer was found to {total} of {subject}, {_whence(capture, unproven)}. "
            f"They are not called lost, because {next(doubts, 'the scan was incomplete')}."
        )
    elif young:
        sentences.append(young_loss)
    elif all(each.lost_count == 0 for each in heap):
        is_unsure = is_lower_bound or any(each.unseen for each in capture.activity)
        sentences.append(
            f"Nothing is {'provably ' * is_unsure}lost in {subject}{_but_for_sizes(capture)}."
        )
    if growing:
        kept = "is kept, and " if growing[0].lost_count == 0 else ""
        owner = "" if sentences else f" of {subject}"
        rate = _rate(growing, " by {} an hour")
        sentences.append(
            f"{amount(growing)}{owner} {kept}keeps growing{rate}, {_whence(capture, growing)}."
        )
        steady = [each for each in heap if each.verdict == Verdict.STEADY]
        if sum(each.bytes for each in steady) > sum(each.bytes for each in growing):
            sentences.append(f"Another {amount(steady)} is steady.")
    elif not lost and not capture.run.host.name:
        sentences.append(f"{subject} has {amount(heap)} in use, {_whence(capture, heap)}.")
    elif not lost:
        is_short = capture.run.duration < LEAST_SECONDS_FOR_VERDICT
        state = (
            "; the trace is too short to tell whether that grows"
            if is_short
            else ", and that is steady"
        )
        sentences.append(
            f"After {span}, {amount(heap)} is held{'' if sentences else f' by {subject}'}{state}."
        )
    return " ".join(sentences)


def advice(capture: HeapCapture, holders: Sequence[Holder]) -> str:
    if capture.overloaded:
        return (
            "use --fast, which samples and costs almost nothing, or accept the cost with "
            "--max-overhead off."
        )
    if unread := next((each for each in capture.activity if each.go_problem), None):
        return f"sudo memtrace rss --stacks -p {unread.pid}, which works without Go's profile."
    is_lost = any(each.lost_count for each in holders)
    if not is_lost and (blind := next((each for each in capture.activity if each.unseen), None)):
        return (
            f"sudo memtrace rss --stacks -p {blind.pid}, which sees any allocator. If the program "
            "has a pool of its own, name it with --alloc-fn and --free-fn."
        )
    if not is_lost and (unproven := next((each for each in holders if each.unproven_count), None)):
        return f"check in the source whether what {caller_of(unproven)} allocates is ever freed."
    if not is_lost and any(each.young_lost_count for each in capture.activity):
        return "trace again with --older 0, to see where they are from."
    if not holders:
        if any(each.allocations for each in capture.activity):
            return "trace for longer, while the process does the work that makes it grow."
        return (
            "trace while the process is doing work. If it has a pool of its own, give --alloc-fn."
        )
    first = next((each for each in holders if each.verdict != Verdict.STEADY), None)
    if not first:
        return (
            "if it grows all the same, trace for longer, or compare two captures (-w) with "
            "`memtrace diff`."
        )
    if first.lost_count:
        return f"free what {caller_of(first)} allocates: no pointer to it is left."
    holder = f" It is kept by {describe_root(first.held_by)}." if first.held_by else ""
    return f"find out why what {caller_of(first)} allocates is never released.{holder}"


def _but_for(capture: HeapCapture) -> str:
    parts = ["what is suppressed"] * bool(capture.suppressed)
    if young := sum(each.young_bytes for each in capture.activity):
        parts.append(f"{format_size(young)} from the last {format_duration(capture.older)}")
    but = f", but for {' and '.join(parts)}" if parts else ""
    return but + _but_for_sizes(capture) + ", as far as sampling shows" * bool(capture.sample)


def _but_for_sizes(capture: HeapCapture) -> str:
    is_limited = capture.min_size or capture.max_size is not None
    return ", among blocks of the sizes that were traced" if is_limited else ""


def _rate(holders: Sequence[Holder], template: str) -> str:
    rate = sum(each.bytes_per_hour or 0 for each in holders)
    return template.format(format_size(rate)) if rate else ""


def _whence(capture: HeapCapture, holders: Sequence[Holder]) -> str:
    first = holders[0]
    process = f" in {capture.run.process(first.pid)}" if len(capture.run.processes) > 1 else ""
    return f"{'from' if len(holders) == 1 else 'the most from'} {caller_of(first)}{process}"

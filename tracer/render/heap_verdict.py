"""The opening of a report of `leaks`, and its next step."""

import re
from collections.abc import Iterator, Sequence

from tracer.analysis.diagnosis import Diagnosis
from tracer.analysis.finding import Cause
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import HeapCapture, Holder, Source
from tracer.render.caveat_words import describe_caveat
from tracer.render.diagnosis_text import busy_children, findings_opening, rise_without_finding
from tracer.render.finding_words import finding_advice
from tracer.render.heap_facts import amount, blocks, caller_of
from tracer.render.run_facts import endings, subject_of
from tracer.render.stack_text import describe_frame
from tracer.units import counted, format_duration, format_size


def verdict(capture: HeapCapture, diagnosis: Diagnosis) -> str:
    """A finding comes first. With none, what limits the report does, since it may hide one."""
    run, limits = capture.run, list(_limits(capture))
    children = busy_children(run)
    if diagnosis.findings:
        is_lower_bound = any(each.scan and each.scan.is_lower_bound for each in capture.activity)
        sentences = findings_opening(diagnosis, run, is_lower_bound=is_lower_bound)
        if not any(each.cause == Cause.LOST for each in diagnosis.findings):
            sentences += _about_loss(capture, "")
        sentences += filter(None, (*limits, children))
    else:
        # A process's name keeps its case.
        calm = re.sub(
            r"^the (?=\d+ processes)", "The ", " ".join(filter(None, _calm(capture, diagnosis)))
        )
        sentences = list(filter(None, (children, *limits, calm)))
    if capture.overloaded:
        rest = ", and went on without probes" * _has_accounts(capture)
        sentences.append(
            f"Tracing was cut short, because it slowed the target down too much{rest}."
        )
    sentences += endings(run)
    holders = capture.holders
    if freed := [each for each in holders if each.before_exec and each.source != Source.MMAP]:
        who = run.process(freed[0].pid) if len(run.processes) > 1 else "It"
        sentences.append(
            f"{who} called exec, which freed {amount(freed)}. The report covers those too."
        )
    if any(each.error_bytes is not None for each in holders):
        sentences.append("The figures are sampled estimates.")
    if count := sum(each.untraced_children for each in capture.activity) * (not children):
        sentences.append(f"That leaves out {counted(count, 'child', 'children')}: -f traces those.")
    return " ".join(sentences)


def _has_accounts(capture: HeapCapture) -> bool:
    return any(each.account for each in capture.activity)


def _limits(capture: HeapCapture) -> Iterator[str]:
    for each in capture.activity:
        if each.go_problem:
            yield (
                f"The Go heap of {capture.run.process(each.pid)} cannot be read, because "
                f"{describe_caveat(each.go_problem)}. The stacks are those of its C heap alone."
            )
    if any(each.not_scanned == Caveat(CaveatKind.SCAN_INTERRUPTED) for each in capture.activity):
        yield "The scan for lost memory was interrupted."
    if unseen := [reason for each in capture.activity for reason in each.unseen]:
        yield f"This report is incomplete, because {describe_caveat(unseen[0])}."


def _about_loss(capture: HeapCapture, where: str) -> Iterator[str]:
    """Tells what the scan says, when it has found no loss."""
    subject, holders = subject_of(capture.run), capture.holders
    if unproven := [each for each in holders if each.unproven_count]:
        total = blocks(
            sum(e.unproven_bytes for e in unproven), sum(e.unproven_count for e in unproven)
        )
        scans = (each.scan for each in capture.activity if each.scan)
        doubts = (describe_caveat(doubt) for each in scans for doubt in each.doubts)
        yield (
            f"No pointer was found to {total} of {subject}, {_whence(capture, unproven)}. "
            f"They are not called lost, because {next(doubts, 'the scan was incomplete')}."
        )
    elif young := sum(each.young_lost_count for each in capture.activity):
        yield (
            f"{subject} lost {'at least ' * bool(capture.sample)}{counted(young, 'block')} in the "
            f"last {format_duration(capture.older)} of the trace, which --older leaves out."
        )
    elif _is_scanned(capture):
        is_unsure = any(e.unseen or (e.scan and e.scan.is_lower_bound) for e in capture.activity)
        has_old = any(each.lost_count for each in capture.untraced)
        what = "Nothing new" if has_old else "Nothing else" if capture.suppressed else "Nothing"
        yield f"{what} is {'provably ' * is_unsure}lost{where}{_but_for_sizes(capture)}."


def _is_scanned(capture: HeapCapture) -> bool:
    if capture.overloaded:
        return all(each.scan and not each.scan.doubts for each in capture.activity)
    heap = [each for each in capture.holders if each.source != Source.MMAP]
    return bool(heap) and all(each.lost_count == 0 for each in heap)


def _calm(capture: HeapCapture, diagnosis: Diagnosis) -> Iterator[str]:
    """Yields the sentences of a report with no finding."""
    run, holders = capture.run, capture.holders
    subject, span = subject_of(run), format_duration(run.duration)
    heap = [each for each in holders if each.source != Source.MMAP] or holders
    if not run.host.name:
        yield (
            f"{subject} has {amount(heap)} in use, {_whence(capture, heap)}."
            if heap
            else f"{subject} has nothing in use."
        )
        return
    rise, slight = rise_without_finding(diagnosis, run), diagnosis.slight
    if not rise and slight and slight[0].caller:
        rise = (
            f"{run.process(slight[0].pid)} kept {format_size(slight[0].bytes)} more in {span}, "
            f"from {describe_frame(slight[0].caller)}, which is too little to matter."
        )
    loss = list(_about_loss(capture, "" if rise else f" in {subject}"))
    has_doubt = any(each.unproven_count for each in holders)
    if rise:
        yield from (*loss, rise) if has_doubt else (rise, *loss)
    elif capture.overloaded:
        yield f"{subject} did not grow in {span}." if _has_accounts(capture) else ""
        yield from loss
    elif holders:
        yield from loss
        owner = "" if loss else f" by {subject}"
        yield f"After {span}, {amount(heap)} is held{owner}{_state(diagnosis, heap)}."
    elif any(each.young_lost_count for each in capture.activity):
        yield from loss
    elif any(each.allocations for each in capture.activity):
        yield f"Nothing that {subject} allocated in {span} is still held{_but_for(capture)}."
    elif capture.unlisted_children:
        children = counted(capture.unlisted_children, "child", "children")
        yield f"{subject} allocated nothing in {span}, and {children} ended with no loss."
    else:
        yield f"Saw no allocation by {subject} in {span}, so this says nothing about leaks."
        if diagnosis.is_judged and _has_accounts(capture):
            yield "Its private memory did not grow."


def _state(diagnosis: Diagnosis, heap: Sequence[Holder]) -> str:
    if not diagnosis.is_judged:
        return "; the trace is too short to tell whether that grows"
    if 2 * sum(each.replaced_bytes for each in heap) > sum(each.bytes for each in heap):
        return ", in place of older blocks: it frees as much as it allocates, and is steady"
    has_grown = any(each.account and each.account.private for each in diagnosis.subjects)
    return ", and that does not keep growing" if has_grown else ", and that is steady"


def advice(capture: HeapCapture, diagnosis: Diagnosis) -> str:
    if unread := next((each for each in capture.activity if each.go_problem), None):
        return f"sudo memtrace rss --stacks -p {unread.pid}, which works without Go's profile."
    if diagnosis.findings:
        return finding_advice(diagnosis.findings[0], capture.run, is_traced=True)
    if busy_children(capture.run):
        return "trace again with -f."
    if capture.overloaded:
        return (
            "if it grows all the same, trace for longer with --fast, which samples and costs "
            "almost nothing."
        )
    if blind := next((each for each in capture.activity if each.unseen), None):
        return (
            f"sudo memtrace rss --stacks -p {blind.pid}, which sees any allocator. If the program "
            "has a pool of its own, name it with --alloc-fn and --free-fn."
        )
    if unproven := next((each for each in capture.holders if each.unproven_count), None):
        return f"check in the source whether what {caller_of(unproven)} allocates is ever freed."
    if any(each.young_lost_count for each in capture.activity):
        return "trace again with --older 0, to see where they are from."
    if capture.holders:
        return (
            "if it grows all the same, trace for longer, or compare two captures (-w) with "
            "`memtrace diff`."
        )
    if any(each.allocations for each in capture.activity):
        return "trace for longer, while the process does the work that makes it grow."
    return "trace while the process is doing work. If it has a pool of its own, give --alloc-fn."


def _but_for(capture: HeapCapture) -> str:
    parts = ["what is suppressed"] * bool(capture.suppressed)
    if young := sum(each.young_bytes for each in capture.activity):
        parts.append(f"{format_size(young)} from the last {format_duration(capture.older)}")
    but = f", but for {' and '.join(parts)}" if parts else ""
    return but + _but_for_sizes(capture) + ", as far as sampling shows" * bool(capture.sample)


def _but_for_sizes(capture: HeapCapture) -> str:
    is_limited = capture.min_size or capture.max_size is not None
    return ", among blocks of the sizes that were traced" if is_limited else ""


def _whence(capture: HeapCapture, holders: Sequence[Holder]) -> str:
    first = max(holders, key=lambda each: each.unproven_bytes or each.weight)
    process = f" in {capture.run.process(first.pid)}" if len(capture.run.processes) > 1 else ""
    return f"{'from' if len(holders) == 1 else 'the most from'} {caller_of(first)}{process}"

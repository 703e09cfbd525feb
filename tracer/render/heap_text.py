"""The report of `leaks`, as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracer.analysis.diagnosis import Diagnosis, diagnose
from tracer.capture.model.heap import HeapActivity, HeapCapture, Holder, Source
from tracer.render.diagnosis_text import evidence
from tracer.render.finding_words import finding_sentences
from tracer.render.heap_facts import (
    family_row,
    process_facts,
    shared_facts,
)
from tracer.render.heap_verdict import advice, verdict
from tracer.render.holder_text import holder_entries
from tracer.render.sections import Facts, Paragraph, Report, Section
from tracer.render.view import View, ranked

_MAPPINGS_SHOWN, _HEADERS_SHOWN, _TOLD = 3, 3, 5


def heap_report(capture: HeapCapture, view: View) -> Report:
    holders, diagnosis = ranked(capture.holders, view), diagnose(capture)
    if view.listed or any(each.blocks for each in holders):
        sections = _by_process(capture, diagnosis, holders, view)
    else:
        sections = [*_headers(capture, diagnosis), *evidence(diagnosis, capture.run, holders, view)]
    return Report(verdict(capture, diagnosis), sections, advice(capture, diagnosis))


def _headers(capture: HeapCapture, diagnosis: Diagnosis) -> Iterator[Section]:
    """Of many processes, only the first few with a finding or a gap have a header."""
    if len(capture.activity) == 1:
        yield Facts(
            [*process_facts(capture, capture.activity[0], is_brief=True), *shared_facts(capture)]
        )
        return
    yield Facts([family_row(capture), *shared_facts(capture)])
    pids = dict.fromkeys(each.pid for each in diagnosis.findings)
    chosen = [each for pid in pids for each in capture.activity if each.pid == pid]
    chosen += [
        each
        for each in capture.activity
        if each.pid not in pids and (each.unseen or each.not_scanned or each.before_exec)
    ]
    for each in chosen[:_HEADERS_SHOWN]:
        yield Facts(process_facts(capture, each, is_brief=True), _heading(capture, each))


def _heading(capture: HeapCapture, activity: HeapActivity) -> str:
    part = f", before exec {activity.before_exec}" if activity.before_exec else ""
    return f"{capture.run.process(activity.pid)}{part}"


def _by_process(
    capture: HeapCapture, diagnosis: Diagnosis, holders: Sequence[Holder], view: View
) -> list[Section]:
    """Lists each process's stacks one by one, whether or not they are part of a finding."""
    by_pid: dict[tuple[int, int | None], list[Holder]] = defaultdict(list)
    for holder in holders:
        by_pid[holder.pid, holder.before_exec].append(holder)
    # The process with the weightiest finding comes first.
    order = {pid: index for index, pid in enumerate(by_pid)}
    activities = sorted(
        capture.activity, key=lambda each: order.get((each.pid, each.before_exec), len(order))
    )
    sections: list[Section] = [
        Paragraph(finding_sentences(each, capture.run)) for each in diagnosis.findings[1:_TOLD]
    ]
    is_single, is_judged = len(activities) == 1, diagnosis.is_judged
    if not is_single:
        sections.append(Facts(shared_facts(capture)))
    for activity in activities:
        own, rows = by_pid[activity.pid, activity.before_exec], process_facts(capture, activity)
        if is_single:
            sections.append(Facts([*rows, *shared_facts(capture)]))
        else:
            sections.append(Facts(rows, _heading(capture, activity)))
        in_heap = [each for each in own if each.source != Source.MMAP]
        sections += holder_entries(in_heap, view.top, is_judged=is_judged)
        if mappings := [each for each in own if each.source == Source.MMAP]:
            sections.append(
                Paragraph("Anonymous mappings, apart from the heap, by what is resident:")
            )
            top = min(view.top, max(_MAPPINGS_SHOWN, view.top // 3))
            sections += holder_entries(mappings, top, is_judged=is_judged)
    return sections

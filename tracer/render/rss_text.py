"""The table and the report of `rss`, as text."""

from collections.abc import Iterator, Sequence

from tracer.analysis.diagnosis import Diagnosis, diagnose
from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.capture.model.heap import Verdict
from tracer.capture.model.processes import Ending
from tracer.capture.model.rss import Footprint, Part, RssCapture
from tracer.render.diagnosis_text import (
    busy_children,
    evidence,
    findings_opening,
    rise_without_finding,
)
from tracer.render.finding_words import finding_advice
from tracer.render.heap_facts import caller_of
from tracer.render.holder_text import holder_entries
from tracer.render.run_facts import endings, run_facts, subject_of
from tracer.render.sections import Facts, Paragraph, Report, Section, Table
from tracer.render.text import clip, join_words
from tracer.render.view import View, ranked
from tracer.render.words import describe_ending
from tracer.units import counted, format_change, format_duration, format_size

_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 12
# A change smaller than this share of the RSS is drawn small, so that noise looks flat.
_LEAST_RANGE = 0.01
_GROWERS_DETAILED = 5
_ENDINGS_LISTED = 20


def rss_report(capture: RssCapture, view: View) -> Report:
    footprints, diagnosis = _ordered(capture.footprints), diagnose(capture)
    growing = [each for each in footprints if each.is_growing]
    ended = [
        f"{each} {describe_ending(each.ending)}"
        for each in capture.run.processes
        if each.ending and each.ending != Ending()
    ]
    rows = [row for each in growing[:_GROWERS_DETAILED] for row in _details(each)]
    rows += [row for each in footprints for row in _restarts(each)]
    rows += [("Ended", each) for each in ended[:_ENDINGS_LISTED]]
    rows += run_facts(capture.run)[not capture.has_stacks :]
    opening = " ".join([*_verdict(capture, diagnosis), *endings(capture.run)])
    sections = [rss_table(capture), Facts(rows), *_stacks(capture, diagnosis, view)]
    return Report(opening, sections, _advice(capture, diagnosis, view))


def rss_table(capture: RssCapture) -> Table:
    rows = [("process", "pid", "start", "now", "an hour", "trend", "verdict", "in")]
    for each in _ordered(capture.footprints):
        kind = _largest(each.kinds) if each.rss[-1] > each.rss[0] or each.is_growing else None
        rate = format_change(each.bytes_per_hour) if each.bytes_per_hour else ""
        sizes = (format_size(each.rss[0]), format_size(each.rss[-1]))
        ending = "exited" if each.has_exited else "exec'd" if each.has_execed else None
        verdict = each.verdict.value if each.is_growing else ending or _calm_verdict(each)
        rows.append(
            (
                clip(each.name, 17),
                str(each.pid),
                *sizes,
                rate,
                _sparkline(each.rss),
                verdict,
                kind.kind.value if kind else "",
            )
        )
    return Table(rows, "<>>>><<<")


def _ordered(footprints: Sequence[Footprint]) -> list[Footprint]:
    return sorted(
        footprints,
        key=lambda e: (not e.is_growing, -(e.bytes_per_hour or 0), e.rss[0] - e.rss[-1], e.pid),
    )


def _largest(parts: Sequence[Part]) -> Part | None:
    return max(
        (each for each in parts if each.now > each.start),
        key=lambda e: e.now - e.start,
        default=None,
    )


def _sparkline(sizes: Sequence[int]) -> str:
    low = min(sizes)
    span = max(max(sizes) - low, low * _LEAST_RANGE, 1)
    width = min(_SPARKLINE_WIDTH, len(sizes))
    picked = (sizes[round(at * (len(sizes) - 1) / max(1, width - 1))] for at in range(width))
    return "".join(_BARS[round((size - low) / span * (len(_BARS) - 1))] for size in picked)


def _calm_verdict(footprint: Footprint) -> str:
    if footprint.account and footprint.account.private:
        return "grew"
    is_judged = footprint.times[-1] - footprint.times[0] >= LEAST_SECONDS_FOR_VERDICT
    return footprint.verdict.value * is_judged


def _verdict(capture: RssCapture, diagnosis: Diagnosis) -> Iterator[str]:
    run, span = capture.run, format_duration(capture.run.duration)
    children = busy_children(run)
    if not diagnosis.findings:
        yield from filter(None, [children])
        if rise := rise_without_finding(diagnosis, run):
            yield rise
        elif not diagnosis.is_judged:
            yield f"{span} is too short to tell whether anything grows."
        else:
            who = subject_of(run) + " itself" * bool(children)
            yield f"Nothing keeps growing in {who}, over {span}."
        return
    yield from findings_opening(diagnosis, run)
    for each in capture.footprints:
        if each.has_execed and each.is_growing and each.pid == diagnosis.findings[0].pid:
            yield f"That was until it called exec, after {format_duration(each.times[-1])}."
    at_fault = {pid for each in diagnosis.findings for pid in (each.pid, *each.other_pids)}
    calm = {each.pid for each in capture.footprints if _calm_verdict(each) == Verdict.STEADY}
    if steady := len(calm - at_fault):
        yield f"{counted(steady, 'process is', 'processes are')} steady."
    yield from filter(None, [children])


def _details(footprint: Footprint) -> list[tuple[str, str]]:
    kinds = [
        f"{format_change(p.now - p.start)} {p.kind}" for p in footprint.kinds if p.now != p.start
    ]
    places = [f"{format_change(p.now - p.start)} in {p.name}" for p in footprint.mappings[:3]]
    text = join_words(kinds) + (f". By mapping: {join_words(places)}" if places else "")
    return [(clip(footprint.name, 20), text)] if kinds else []


def _restarts(footprint: Footprint) -> list[tuple[str, str]]:
    earlier = ", ".join(map(str, footprint.earlier_pids))
    text = f"{footprint.name}, earlier pid {earlier}. Its figures are since the last start"
    return [("Restarted", text)] if earlier else []


def _stacks(capture: RssCapture, diagnosis: Diagnosis, view: View) -> list[Section]:
    if not capture.has_stacks:
        return list(evidence(diagnosis, capture.run, (), view))
    explained = sum(holder.bytes for holder in capture.holders)
    growth = sum(each.rss[-1] - each.rss[0] for each in capture.footprints)
    is_over = any(each.has_exited for each in capture.footprints)
    is_over |= any(holder.before_exec for holder in capture.holders)
    state = "was in memory to the end" if is_over else "is still in memory"
    intro = (
        f"These stacks were the first to touch {format_size(explained)} that {state}, "
        f"while RSS changed by {format_change(growth)}. Whoever touches a page first need not be "
        "who allocated it, or who keeps it."
    )
    holders = ranked(capture.holders, view)
    if view.listed:
        return [Paragraph(intro), *holder_entries(holders, view.top, is_judged=diagnosis.is_judged)]
    return [Paragraph(intro), *evidence(diagnosis, capture.run, holders, view)]


def _advice(capture: RssCapture, diagnosis: Diagnosis, view: View) -> str:
    if diagnosis.findings:
        return finding_advice(diagnosis.findings[0], capture.run, is_traced=False)
    if busy_children(capture.run):
        return "run it again with -f."
    if capture.holders:
        return (
            f"look at {caller_of(ranked(capture.holders, view)[0])}. `memtrace leaks` tells "
            "whether memory is lost."
        )
    largest = max(capture.footprints, key=lambda each: each.rss[-1] - each.rss[0], default=None)
    is_there = largest and not largest.has_exited
    command = f" (then: sudo memtrace leaks -p {largest.pid})" if largest and is_there else ""
    return f"slow growth takes hours to show, so run it again with -d 18h -w rss.mtrace{command}"

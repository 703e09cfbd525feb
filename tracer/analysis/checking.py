"""What --check makes of a capture."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracer.analysis.census import Cause, findings_of
from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.census import CensusCapture
from tracer.capture.model.heap import HeapCapture, Scan
from tracer.capture.model.processes import ProcessInfo
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.syscalls import CallsCapture

# One caveat, or one that is followed by its cause.
Gap = tuple[Caveat, ...]

# Of any other kind of capture, each item is a finding.
_FINDINGS: dict[type, Callable[[Any], Iterable[object]]] = {
    HeapCapture: lambda capture: (each.lost_count for each in capture.holders),
    CensusCapture: lambda capture: (
        each.cause != Cause.FRAGMENTATION for each in findings_of(capture)
    ),
    CallsCapture: lambda capture: capture.double_closes,
    RssCapture: lambda capture: (each.is_growing for each in capture.footprints),
}


def has_findings(capture: Capture) -> bool:
    findings = _FINDINGS.get(type(capture))
    return any(findings(capture) if findings else capture.items)


def why_incomplete(capture: Capture) -> Iterator[Caveat]:
    """Yields the reasons why its figures may be too low."""
    if isinstance(capture, HeapCapture):
        if capture.overloaded:
            yield Caveat(CaveatKind.CUT_SHORT)
        if children := sum(each.untraced_children for each in capture.activity):
            yield Caveat(CaveatKind.UNTRACED_CHILDREN, figures=(children,))
        yield from (reason for each in capture.activity for reason in each.unseen)
    if isinstance(capture, CensusCapture):
        yield from (reason for each in capture.censuses for reason in each.missing)
    if capture.run.dropped:
        yield Caveat(CaveatKind.HAS_DROPS)
    yield from capture.run.gaps


def why_unchecked(capture: Capture) -> Iterator[Gap]:
    """Yields the reasons why a finding may have been missed."""
    yield from ((each,) for each in why_incomplete(capture))
    if isinstance(capture, RssCapture) and capture.run.duration < LEAST_SECONDS_FOR_VERDICT:
        yield (Caveat(CaveatKind.TOO_SHORT, figures=(LEAST_SECONDS_FOR_VERDICT,)),)
    for census in capture.censuses if isinstance(capture, CensusCapture) else ():
        yield from _scan_gaps(capture.run.process(census.pid), census.scan, census.not_scanned)
    if not isinstance(capture, HeapCapture):
        return
    for each in capture.activity:
        process = capture.run.process(each.pid)
        if gaps := _scan_gaps(process, each.scan, None if capture.overloaded else each.not_scanned):
            yield from gaps
        elif each.young_lost_count:
            yield (Caveat(CaveatKind.YOUNG_LOSSES, process),)
        elif each.allocations is None:
            yield (Caveat(CaveatKind.ONLY_PROFILE, process),)


def _scan_gaps(process: ProcessInfo, scan: Scan | None, not_scanned: Caveat | None) -> list[Gap]:
    if not_scanned:
        return [(Caveat(CaveatKind.NOT_SCANNED, process), not_scanned)]
    doubts = scan.doubts[:1] if scan else ()
    return [(Caveat(CaveatKind.HAS_UNPROVEN_BLOCKS, process), each) for each in doubts]

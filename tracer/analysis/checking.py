"""What --check makes of a capture."""

import enum
from collections.abc import Collection, Iterator, Sequence

from tracer.analysis.accounting import LEAST_GROWTH
from tracer.analysis.census import census_findings
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.finding import Cause, Finding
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


class FailOn(enum.StrEnum):
    """A kind of finding that --check can fail on."""

    LOST = enum.auto()
    GROWTH = enum.auto()
    FRAGMENTATION = enum.auto()


def has_findings(capture: Capture, fail_on: Collection[FailOn] | None = None) -> bool:
    """Of a capture that is not about memory, each item is a finding."""
    if isinstance(capture, CensusCapture):
        findings: Sequence[Finding] = census_findings(capture)
    elif isinstance(capture, HeapCapture | RssCapture):
        findings = diagnose(capture).findings
    else:
        return bool(capture.double_closes if isinstance(capture, CallsCapture) else capture.items)
    chosen = _chosen(capture, fail_on)
    return any(kind in chosen for each in findings for kind in _kinds(each))


def _chosen(capture: Capture, fail_on: Collection[FailOn] | None) -> Collection[FailOn]:
    return fail_on or [FailOn.GROWTH if isinstance(capture, RssCapture) else FailOn.LOST]


def _kinds(finding: Finding) -> Iterator[FailOn]:
    if finding.cause in (Cause.LOST, Cause.CORRUPT):
        yield FailOn.LOST
    if finding.cause == Cause.FRAGMENTATION:
        yield FailOn.FRAGMENTATION
    if finding.cause == Cause.LOST:
        is_growth = (
            any(each.is_growing for each in finding.holders) and finding.change >= LEAST_GROWTH
        )
    else:
        is_growth = bool(finding.change) and not finding.is_old
    if is_growth:
        yield FailOn.GROWTH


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


def why_unchecked(capture: Capture, fail_on: Collection[FailOn] | None = None) -> Iterator[Gap]:
    """Yields the reasons why a finding may have been missed."""
    yield from ((each,) for each in why_incomplete(capture))
    chosen = _chosen(capture, fail_on)
    is_about_memory = isinstance(capture, HeapCapture | RssCapture | CensusCapture)
    is_short = (
        isinstance(capture, CensusCapture) or capture.run.duration < LEAST_SECONDS_FOR_VERDICT
    )
    if is_about_memory and FailOn.GROWTH in chosen and is_short:
        yield (Caveat(CaveatKind.TOO_SHORT, figures=(LEAST_SECONDS_FOR_VERDICT,)),)
    if FailOn.LOST not in chosen:
        return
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

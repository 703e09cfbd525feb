"""What --check makes of a capture."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.syscalls import CallsCapture

# One caveat, or one that is followed by its cause.
Gap = tuple[Caveat, ...]

# Of any other kind of capture, each item is a finding.
_FINDINGS: dict[type, Callable[[Any], Iterable[object]]] = {
    HeapCapture: lambda capture: (each.lost_count for each in capture.holders),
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
    if capture.run.dropped:
        yield Caveat(CaveatKind.HAS_DROPS)
    yield from capture.run.gaps


def why_unchecked(capture: Capture) -> Iterator[Gap]:
    """Yields the reasons why a finding may have been missed."""
    yield from ((each,) for each in why_incomplete(capture))
    if isinstance(capture, RssCapture) and capture.run.duration < LEAST_SECONDS_FOR_VERDICT:
        yield (Caveat(CaveatKind.TOO_SHORT, figures=(LEAST_SECONDS_FOR_VERDICT,)),)
    if not isinstance(capture, HeapCapture):
        return
    for each in capture.activity:
        process = capture.run.process(each.pid)
        if each.not_scanned and not capture.overloaded:
            yield Caveat(CaveatKind.NOT_SCANNED, process), each.not_scanned
        elif each.scan and each.scan.doubts:
            yield Caveat(CaveatKind.HAS_UNPROVEN_BLOCKS, process), each.scan.doubts[0]
        elif each.young_lost_count:
            yield (Caveat(CaveatKind.YOUNG_LOSSES, process),)
        elif each.allocations is None:
            yield (Caveat(CaveatKind.ONLY_PROFILE, process),)

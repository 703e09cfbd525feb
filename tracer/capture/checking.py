"""What --check makes of a capture."""

from collections.abc import Iterator

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.findings import Capture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture
from tracer.capture.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.units import counted


def has_findings(capture: Capture) -> bool:
    match capture:
        case HeapCapture():
            return any(holder.lost_count for holder in capture.holders)
        case ForksCapture():
            return bool(capture.crashes)
        case SpinsCapture():
            return bool(capture.spins)
        case CallsCapture():
            return bool(capture.double_closes)
        case RssCapture():
            return any(footprint.is_growing for footprint in capture.footprints)


def why_incomplete(capture: Capture) -> Iterator[str]:
    """Why its figures may be too low. Each reason completes "Not checked, because ..."."""
    if isinstance(capture, HeapCapture):
        if capture.overloaded:
            yield "tracing was cut short (use --fast, or --max-overhead off)"
        if children := sum(each.untraced_children for each in capture.activity):
            yield f"{counted(children, 'child', 'children')} ran untraced (add -f)"
        yield from (reason for each in capture.activity for reason in each.unseen)
    if capture.run.dropped:
        yield "some of what happened was dropped"
    yield from capture.run.gaps


def why_unchecked(capture: Capture) -> Iterator[str]:
    """The same, for why a finding may have been missed."""
    yield from why_incomplete(capture)
    if isinstance(capture, RssCapture) and capture.run.duration < LEAST_SECONDS_FOR_VERDICT:
        yield f"a trace under {LEAST_SECONDS_FOR_VERDICT} s cannot tell growth"
    if not isinstance(capture, HeapCapture):
        return
    for each in capture.activity:
        process = capture.run.process(each.pid)
        if each.not_scanned and not capture.overloaded:
            yield f"{process} was not scanned for lost memory, because {each.not_scanned}"
        elif each.scan and each.scan.doubts:
            yield f"{process} has blocks with no pointer, and {each.scan.doubts[0]}"
        elif each.young_lost_count:
            yield f"{process} lost blocks that are too young to be shown (use --older 0)"
        elif each.allocations is None:
            yield f"the heap of {process} is known from a profile, which tells nothing of loss"

"""The kinds of capture, one for each investigation."""

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture

Capture = HeapCapture | ForksCapture | SpinsCapture | CallsCapture | RssCapture

COMMANDS: dict[type, str] = {
    HeapCapture: "leaks",
    ForksCapture: "forkcrash",
    SpinsCapture: "spin",
    CallsCapture: "syscalls",
    RssCapture: "rss",
}


def has_findings(capture: Capture) -> bool:
    """What --check fails on."""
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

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

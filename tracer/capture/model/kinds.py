"""The kinds of capture, by the command that makes each."""

from tracer.capture.model.census import CensusCapture
from tracer.capture.model.children import ForksCapture, SpinsCapture
from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.syscalls import CallsCapture

KINDS: dict[str, type[Capture]] = {
    kind.command: kind
    for kind in (HeapCapture, ForksCapture, SpinsCapture, CallsCapture, RssCapture, CensusCapture)
}

"""Picks the text report that fits a capture."""

from tracer.capture.findings import Capture
from tracer.render.heap_text import heap_report
from tracer.render.view import View


def text_report(capture: Capture, view: View) -> str:
    return heap_report(capture, view)

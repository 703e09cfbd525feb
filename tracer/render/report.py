"""Picks the text that fits a capture."""

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.findings import Capture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture
from tracer.render.calls_text import calls_report, stream_text
from tracer.render.crash_text import crash_sections, forks_report
from tracer.render.disclosure import disclosure
from tracer.render.heap_text import heap_report
from tracer.render.rss_text import rss_report
from tracer.render.spin_text import spin_sections, spins_report
from tracer.render.text import WIDTH, document
from tracer.render.view import View


def text_report(capture: Capture, view: View) -> str:
    counts = capture.run.filtered
    warning = f"{counts} This is about the rest.\n\n" if counts and counts.left_out else ""
    text = warning + _findings(capture, view)
    if view.is_saved and (hidden := disclosure(capture, text)):
        findings, _, advice = text.rpartition("\n\n")
        return f"{findings}\n\n{document([hidden])}\n{advice}"
    return text


def _findings(capture: Capture, view: View) -> str:
    match capture:
        case HeapCapture():
            return heap_report(capture, view)
        case ForksCapture():
            return forks_report(capture)
        case SpinsCapture():
            return spins_report(capture)
        case CallsCapture():
            return calls_report(capture, view)
        case RssCapture():
            return rss_report(capture, view)


def news_text(news: Capture) -> str:
    """Findings that are printed as they come, ahead of the final report."""
    match news:
        case CallsCapture():
            return stream_text(news)
        case ForksCapture():
            sections = [lines for crash in news.crashes for lines in crash_sections(news, crash)]
        case SpinsCapture():
            sections = [lines for spin in news.spins for lines in spin_sections(news.run, spin)]
        case _:
            return ""
    return document([*sections, [" still tracing ".center(WIDTH, "-")]]) + "\n"

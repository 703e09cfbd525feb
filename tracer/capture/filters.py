"""Keeps the findings whose stacks have, or lack, some function or module."""

import functools
import re
from dataclasses import replace

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.findings import Capture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture
from tracer.capture.run import Filtered
from tracer.capture.stacks import Stack


def filtered(
    capture: Capture, focus: re.Pattern[str] | None, ignore: re.Pattern[str] | None
) -> Capture:
    if not (focus or ignore):
        return capture
    left_out = kept = 0

    @functools.cache
    def is_match(pattern: re.Pattern[str], text: str) -> bool:
        return bool(pattern.search(text))

    def has(stack: Stack | None, pattern: re.Pattern[str]) -> bool:
        frames = stack.frames if stack else ()
        return any(
            is_match(pattern, f.function or "") or is_match(pattern, f.module) for f in frames
        )

    def passes(stack: Stack | None) -> bool:
        nonlocal left_out, kept
        is_kept = (not focus or has(stack, focus)) and not (ignore and has(stack, ignore))
        left_out, kept = left_out + (not is_kept), kept + is_kept
        return is_kept

    match capture:
        case HeapCapture() | RssCapture():
            capture = replace(capture, holders=tuple(e for e in capture.holders if passes(e.stack)))
        case ForksCapture():
            capture = replace(capture, crashes=tuple(e for e in capture.crashes if passes(e.stack)))
        case SpinsCapture():
            capture = replace(capture, spins=tuple(e for e in capture.spins if passes(e.stack)))
        case CallsCapture():
            capture = replace(capture, calls=tuple(e for e in capture.calls if passes(e.stack)))
    counts = Filtered(kept, left_out)
    run = replace(capture.run, notes=(*capture.run.notes, str(counts)), filtered=counts)
    return replace(capture, run=run)

"""Keeps the findings whose stacks have, or lack, some function or module."""

import functools
import re
from dataclasses import replace

from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.run import Capture, Filtered, Run
from tracer.capture.model.stacks import Stack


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

    rest = capture.with_items(each for each in capture.items if passes(each.stack))
    counts = Filtered(kept, left_out)
    if isinstance(rest, HeapCapture):
        rest = replace(rest, untraced=tuple(each for each in rest.untraced if passes(each.stack)))
    return replace(rest, run=replace(capture.run, filtered=counts))


def filter_counts(*runs: Run) -> Filtered:
    counts = [run.filtered for run in runs if run.filtered]
    return Filtered(sum(each.kept for each in counts), sum(each.left_out for each in counts))

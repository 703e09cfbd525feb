"""A capture or a diff as one HTML page that needs no network."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.diff import Diff
from tracer.capture.findings import COMMANDS, Capture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture
from tracer.render.chart import Line, chart
from tracer.render.diff_text import diff_report
from tracer.render.flame_tree import flame_tree
from tracer.render.profile import UNKNOWN_FRAME, Labels, profile_of
from tracer.render.report import text_report
from tracer.render.text import printable, subject_of
from tracer.render.view import View

_ASSETS = Path(__file__).with_name("page")
_LEAST_STACKS_SHOWN = 50
# In a report of crashes or spins, a section that starts so stands beside the stack.
_BESIDE_STACK = ("  Last calls", "  It made no system calls", "  The loop", "  Each time")


def html_report(capture: Capture, view: View) -> str:
    profile, labels = profile_of(capture), Labels()
    flame = None
    if profile.stacks and not isinstance(capture, ForksCapture | SpinsCapture):
        paths = [(labels.of(s.frames[::-1]), s.weight, s.lost, s.growing) for s in profile.stacks]
        flame = {"mode": "verdict", "unit": profile.unit, "tree": flame_tree(list(paths))}
    text = text_report(capture, replace(view, top=max(view.top, _LEAST_STACKS_SHOWN), calls=False))
    title = f"memtrace {COMMANDS[type(capture)]}: {subject_of(capture.run)}"
    return _page(title, text, flame, chart(_lines(capture)))


def html_diff(diff: Diff, view: View) -> str:
    """A frame is as wide as the larger of its two costs, so that what went away shows too."""
    labels = Labels()
    costs = ((c, -diff.between(c.old_bytes, 0), diff.between(0, c.new_bytes)) for c in diff.changes)
    paths = [
        (labels.of(c.holder.stack.frames[::-1] or (UNKNOWN_FRAME,)), max(old, new), old, new)
        for c, old, new in costs
    ]
    flame = {"mode": "diff", "unit": "bytes", "tree": flame_tree(list(paths))} if paths else None
    text = diff_report(diff, replace(view, top=max(view.top, _LEAST_STACKS_SHOWN)))
    return _page(f"memtrace diff: {subject_of(diff.new)}", text, flame, "")


def _lines(capture: Capture) -> list[Line]:
    lines: list[Line] = []
    if isinstance(capture, HeapCapture):
        for activity in capture.activity:
            process, times = (
                capture.run.process(activity.pid),
                [each.time for each in activity.history],
            )
            lines.append(
                (f"RSS of {process}", times, [each.resident.rss for each in activity.history])
            )
            lines.append(("its traced heap", times, [each.heap_bytes for each in activity.history]))
    elif isinstance(capture, RssCapture):
        by_growth = sorted(capture.footprints, key=lambda each: each.rss[0] - each.rss[-1])
        lines += [(f"RSS of {each.name} ({each.pid})", each.times, each.rss) for each in by_growth]
    return lines


def _sections(sections: Sequence[str]) -> str:
    """The text report's own sections, so that the page says the same."""
    blocks: list[str] = []
    waiting = ""
    for section in sections:
        is_prose = not section.startswith((" ", "==")) and not section[0].isdigit()
        block = (
            f"<p>{html.escape(section)}</p>" if is_prose else f"<pre>{html.escape(section)}</pre>"
        )
        if section.startswith(_BESIDE_STACK[2:]):
            waiting = block
        elif waiting or section.startswith(_BESIDE_STACK):
            pair = block + waiting if waiting else blocks.pop() + block
            blocks.append(f'<div class="pair">{pair}</div>')
            waiting = ""
        else:
            blocks.append(block)
    return "\n".join(blocks)


def _page(title: str, text: str, flame: dict[str, Any] | None, picture: str) -> str:
    verdict, *sections = text.strip("\n").split("\n\n")
    scripts = (
        [(_ASSETS / name).read_text() for name in ("d3-flame-graph.min.js", "page.js")]
        if flame
        else []
    )
    digests = (
        base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts
    )
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"
    # No `<` stands in the data, so no name can end its element.
    data = json.dumps(flame, separators=(",", ":")).replace("<", "\\u003c")
    styles = "".join(
        (_ASSETS / name).read_text() for name in ("d3-flame-graph.min.css", "page.css")
    )
    return (
        (_ASSETS / "page.html")
        .read_text()
        .format(
            policy=f"default-src 'none'; style-src 'unsafe-inline'; script-src {allowed}",
            title=html.escape(printable(title)),
            styles=styles,
            verdict=html.escape(verdict),
            flame_state="" if flame else "hidden",
            chart=f"<h2>Over time</h2>{picture}" if picture else "",
            sections=_sections(sections),
            data=data,
            scripts="".join(f"<script>{each}</script>" for each in scripts),
        )
    )

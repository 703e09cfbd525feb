"""A capture or a diff as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracer.analysis.census_diff import CensusDiff
from tracer.analysis.diff import Diff
from tracer.capture.model.run import Capture
from tracer.render.census_diff import census_diff_report
from tracer.render.chart import chart
from tracer.render.diff_text import diff_report
from tracer.render.flame_tree import flame_tree
from tracer.render.html_layout import escaped, html_of
from tracer.render.profile import UNKNOWN_FRAME, Labels
from tracer.render.renderers import renderer_of
from tracer.render.report import report_of
from tracer.render.run_facts import subject_of
from tracer.render.sections import Report, next_step
from tracer.render.text import printable
from tracer.render.view import View

_ASSETS = Path(__file__).with_name("page")
_LEAST_STACKS_SHOWN = 50


def html_report(capture: Capture, view: View) -> str:
    renderer, labels = renderer_of(capture), Labels()
    flame = None
    if renderer.has_flame_graph and (profile := renderer.profile(capture)).stacks:
        paths = [(labels.of(s.frames[::-1]), s.weight, s.lost, s.growing) for s in profile.stacks]
        flame = {"mode": renderer.flame_mode, "unit": profile.unit, "tree": flame_tree(list(paths))}
    report = report_of(capture, _at_length(view))
    title = f"memtrace {capture.command}: {subject_of(capture.run)}"
    return _page(title, report, flame, chart(renderer.lines(capture)))


def html_diff(diff: Diff, view: View) -> str:
    labels = Labels()
    paths = (
        (labels.of(c.holder.stack.frames[::-1] or (UNKNOWN_FRAME,)), c.old_bytes, c.new_bytes)
        for c in diff.changes
    )
    return _diff_page(diff, paths, diff_report(diff, _at_length(view)))


def html_census_diff(diff: CensusDiff, view: View) -> str:
    paths = (
        ([printable(str(c.holder)), printable(str(c.type))], c.old_bytes, c.new_bytes)
        for c in diff.pairs
    )
    return _diff_page(diff.whole, paths, census_diff_report(diff, _at_length(view)))


def _at_length(view: View) -> View:
    return replace(view, listed=max(view.top, _LEAST_STACKS_SHOWN), calls=False)


def _diff_page(diff: Diff, sizes: Iterable[tuple[list[str], int, int]], report: Report) -> str:
    """A frame is as wide as the larger of its two costs, so that what went away shows too."""
    costs = ((names, -diff.between(old, 0), diff.between(0, new)) for names, old, new in sizes)
    paths = [(names, max(old, new), old, new) for names, old, new in costs]
    flame = {"mode": "diff", "unit": "bytes", "tree": flame_tree(list(paths))} if paths else None
    return _page(f"memtrace diff: {subject_of(diff.new)}", report, flame, "")


def _page(title: str, report: Report, flame: dict[str, Any] | None, picture: str) -> str:
    verdict = " ".join(filter(None, (report.qualifier, report.opening)))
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
            title=escaped(title),
            styles=styles,
            verdict=escaped(verdict),
            flame_state="" if flame else "hidden",
            chart=f"<h2>Over time</h2>{picture}" if picture else "",
            sections="\n".join(map(html_of, (*report.sections, next_step(report.advice)))),
            data=data,
            scripts="".join(f"<script>{each}</script>" for each in scripts),
        )
    )

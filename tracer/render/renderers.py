"""How each kind of capture is shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.capture.model.census import CensusCapture
from tracer.capture.model.children import ForksCapture, SpinsCapture
from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.syscalls import CallsCapture
from tracer.render.calls_text import calls_report, stream_text
from tracer.render.census_json import census_members, census_profile
from tracer.render.census_text import census_report
from tracer.render.chart import Line, heap_lines, rss_lines
from tracer.render.crash_text import forks_news, forks_report
from tracer.render.findings_json import Members
from tracer.render.heap_text import heap_report
from tracer.render.json_members import (
    calls_members,
    forks_members,
    heap_members,
    rss_members,
    spins_members,
)
from tracer.render.profile import Profile, counted_profile, holders_profile
from tracer.render.rss_text import rss_report
from tracer.render.sections import Report
from tracer.render.spin_text import spins_news, spins_report
from tracer.render.view import View


@dataclass(frozen=True)
class Renderer:
    """The functions that show one kind of capture."""

    report: Callable[[Any, View], Report]
    json: Callable[[Any, View], Members]
    # The text of findings that are printed as they come.
    news: Callable[[Any], str] = lambda capture: ""
    profile: Callable[[Any], Profile] = counted_profile
    # For the page.
    lines: Callable[[Any], Sequence[Line]] = lambda capture: ()
    has_flame_graph: bool = True
    # What page.js colours it by.
    flame_mode: str = "verdict"


_RENDERERS = {
    HeapCapture: Renderer(heap_report, heap_members, profile=holders_profile, lines=heap_lines),
    ForksCapture: Renderer(forks_report, forks_members, forks_news, has_flame_graph=False),
    SpinsCapture: Renderer(spins_report, spins_members, spins_news, has_flame_graph=False),
    CensusCapture: Renderer(
        census_report, census_members, profile=census_profile, flame_mode="census"
    ),
    CallsCapture: Renderer(calls_report, calls_members, stream_text),
    RssCapture: Renderer(rss_report, rss_members, profile=holders_profile, lines=rss_lines),
}


def renderer_of(capture: Capture) -> Renderer:
    return _RENDERERS[type(capture)]

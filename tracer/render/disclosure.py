"""What a capture gives away beyond its text report, so that its owner knows before sharing it."""

import re
from collections.abc import Iterator

from tracer.capture.format.codec import frames_in
from tracer.capture.model.children import ForksCapture
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.render.sections import Facts
from tracer.render.text import printable

_WORD = re.compile(r"[^\s\"<>,]+")
# In a call: a string, or what a descriptor refers to.
_TEXT = re.compile(r'"((?:[^"\\]|\\.)*)"|\d<(.*?[^-])>')


def disclosure(capture: Capture, report: str) -> Facts | None:
    if not capture.run.host.name:
        return None
    shown = set(_WORD.findall(report))
    hidden = [
        name
        for name in dict.fromkeys(_names(capture))
        if not set(_WORD.findall(printable(name))) <= shown
    ]
    names = "".join(f", {name}" for name in hidden)
    return Facts([("Also saved", f"the host's name {capture.run.host.name}{names}")])


def _names(capture: Capture) -> Iterator[str]:
    yield from filter(None, (each.executable for each in capture.run.processes))
    yield from sorted({frame.folder for frame in frames_in(capture) if frame.folder})
    if isinstance(capture, RssCapture):
        parts = (part for each in capture.footprints for part in each.mappings)
        yield from (part.name for part in parts if part.name.startswith("/"))
    if isinstance(capture, ForksCapture):
        for crash in capture.crashes:
            yield from crash.connections
            yield from ("".join(each) for call in crash.calls for each in _TEXT.findall(call))

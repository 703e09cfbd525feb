"""Sizes over time, as an SVG image."""

import html
from collections.abc import Sequence

from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.rss import RssCapture
from tracer.render.text import clip
from tracer.units import format_duration, format_size

Line = tuple[str, Sequence[float], Sequence[int]]

MAX_LINES = 8
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 960, 220, 80, 24
_GRID_LINES = 4


def chart(lines: Sequence[Line]) -> str:
    lines = [line for line in lines if len(line[1]) > 1][:MAX_LINES]
    if not lines:
        return ""
    end = max(times[-1] for _, times, _ in lines) or 1
    top = max(max(sizes) for _, _, sizes in lines) or 1

    def x(time: float) -> float:
        return round(_LEFT + time / end * (_WIDTH - _LEFT - _MARGIN), 1)

    def y(size: float) -> float:
        return round(_HEIGHT - _MARGIN - size / top * (_HEIGHT - 1.5 * _MARGIN), 1)

    parts, legend = [], []
    for step in range(_GRID_LINES + 1):
        size, time = top * step / _GRID_LINES, end * step / _GRID_LINES
        moment = format_duration(time) if step else 0
        parts += [
            f'<path class="grid" d="M{_LEFT} {y(size)}H{x(end)}"/>',
            f'<text x="{_LEFT - 8}" y="{y(size) + 4}" text-anchor="end">{format_size(size)}</text>',
            f'<text x="{x(time)}" y="{_HEIGHT - 6}" text-anchor="middle">{moment}</text>',
        ]
    for index, (name, times, sizes) in enumerate(lines):
        points = " ".join(f"{x(time)},{y(size)}" for time, size in zip(times, sizes, strict=True))
        parts.append(f'<polyline class="line{index}" points="{points}"/>')
        legend.append(f'<span class="key line{index}">{html.escape(clip(name, 60))}</span>')
    image = f'<svg class="chart" role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'
    return f'<p class="legend">{" ".join(legend)}</p>{image}'


def heap_lines(capture: HeapCapture) -> list[Line]:
    lines: list[Line] = []
    for activity in capture.activity:
        process, history = capture.run.process(activity.pid), activity.history
        times = [each.time for each in history]
        lines.append((f"RSS of {process}", times, [each.resident.rss for each in history]))
        lines.append(("its traced heap", times, [each.heap_bytes for each in history]))
    return lines


def rss_lines(capture: RssCapture) -> list[Line]:
    by_growth = sorted(capture.footprints, key=lambda each: each.rss[0] - each.rss[-1])
    return [(f"RSS of {each.name} ({each.pid})", each.times, each.rss) for each in by_growth]

"""`memtrace diff`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from tracer.cli.options import Parsed, format_options
from tracer.errors import MemtraceError
from tracer.units import parse_size
lazy from tracer.analysis.census_diff import CensusDiff, compare_censuses
lazy from tracer.analysis.checking import why_incomplete
lazy from tracer.analysis.diff import Diff, compare
lazy from tracer.capture.model.census import CensusCapture
lazy from tracer.capture.model.heap import HeapCapture
lazy from tracer.capture.model.rss import RssCapture
lazy from tracer.cli.checking import end_check
lazy from tracer.cli.reading import ReadOptions
lazy from tracer.render.caveat_words import describe_caveat
lazy from tracer.render.census_diff import census_diff_members, census_diff_report
lazy from tracer.render.diff_text import diff_report
lazy from tracer.render.html_report import html_census_diff, html_diff
lazy from tracer.render.json_report import json_diff
lazy from tracer.render.text_layout import report_text
lazy from tracer.render.view import View


def _parse_units(text: str) -> tuple[float, float]:
    try:
        counts = [float(word) for word in text.split(",")]
    except ValueError:
        counts = []
    if len(counts) not in (1, 2) or not all(0 < each < math.inf for each in counts):
        raise ValueError(f"{text!r} is not an amount of work. Write it like 1000, or 1000,2000.")
    return counts[0], counts[-1]


def _parse_threshold(text: str) -> tuple[float, bool]:
    """Returns the amount, and whether it is a share."""
    try:
        if not text.endswith("%"):
            return parse_size(text), False
        if 0 <= float(text[:-1]) < math.inf:
            return float(text[:-1]) / 100, True
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a threshold. Write it like 10% or 64k.")


@click.command()
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option(
    "--per",
    type=Parsed("n[,m]", _parse_units),
    help=(
        "Compare the bytes for each unit of work: N in both captures, or N in the old and M in "
        "the new."
    ),
)
@click.option(
    "--threshold",
    type=Parsed("percent|size", _parse_threshold),
    default="10%",
    show_default=True,
    help="The growth that --check allows.",
)
@format_options("text", "json", "html")
def diff(
    old: Path,
    new: Path,
    per: tuple[float, float] | None,
    threshold: tuple[float, bool],
    **values: Any,
) -> None:
    """Show what costs more in NEW than in OLD: captures of leaks, heap or rss, or heap profiles.

    \b
    Examples:
      memtrace diff 8.6.mtrace 8.8.mtrace --per 100000
      memtrace diff main.mtrace branch.mtrace --check --threshold 5%
    """

    options = ReadOptions(**values)
    before, after = options.read(old, new)
    if isinstance(before, CensusCapture) and isinstance(after, CensusCapture):
        censuses = compare_censuses(before, after, per)
        result, pieces = censuses.whole, _render_censuses(censuses, options.format, options.view)
    elif isinstance(before, HeapCapture | RssCapture) and isinstance(after, type(before)):
        result = compare(before, after, per)
        pieces = _render(result, options.format, options.view)
    else:
        mismatch = f"{old} is a capture of {before.command}, and {new} one of {after.command}."
        raise MemtraceError(
            f"Both are captures of {after.command}." if type(before) is type(after) else mismatch,
            "diff compares two captures of leaks, two of heap, or two of rss.",
        )
    options.write(pieces, [old, new])

    limit, is_share = threshold
    if options.check:
        sides = ((old, before), (new, after))
        gaps = (
            f"in {path}, {describe_caveat(gap)}"
            for path, each in sides
            for gap in why_incomplete(each)
        )
        end_check((result.share if is_share else result.total) > limit, gaps)


def _render(result: Diff, form: str, view: View) -> Iterable[str]:
    if form == "json":
        return json_diff(result)
    return [html_diff(result, view) if form == "html" else report_text(diff_report(result, view))]


def _render_censuses(result: CensusDiff, form: str, view: View) -> Iterable[str]:
    if form == "json":
        return json_diff(result.whole, census_diff_members(result))
    if form == "html":
        return [html_census_diff(result, view)]
    return [report_text(census_diff_report(result, view))]

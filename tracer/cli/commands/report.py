"""`memtrace report`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from tracer.cli.options import fail_on_option, format_options
from tracer.errors import MemtraceError
lazy from tracer.analysis.checking import FailOn
lazy from tracer.capture.model.rss import RssCapture
lazy from tracer.capture.model.run import Capture
lazy from tracer.cli.checking import check_capture, require_check
lazy from tracer.cli.reading import ReadOptions
lazy from tracer.render import html_report, json_report, pprof, top
lazy from tracer.render.renderers import renderer_of
lazy from tracer.render.report import text_report
lazy from tracer.render.view import View


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@format_options("text", "json", "top", "pprof", "folded", "html")
@fail_on_option
def report(file: Path, fail_on: frozenset[FailOn] | None, **values: Any) -> None:
    """Show a saved capture, or a pprof heap profile. It needs no root and no original binaries.

    \b
    Examples:
      memtrace report lrmd.mtrace
      memtrace report lrmd.mtrace --format html -o lrmd.html
      memtrace report lrmd.mtrace --debug-dir ./debug --focus libcrm
    """

    options = ReadOptions(**values)
    require_check(fail_on, check=options.check)
    (capture,) = options.read(file)
    options.write(_render(capture, options.format, options.view), [file])
    if options.check:
        check_capture(capture, fail_on)


def _render(capture: Capture, form: str, view: View) -> Iterable[str | bytes]:

    if form == "json":
        return json_report.json_report(capture, view)
    if form in ("text", "html"):
        return [(text_report if form == "text" else html_report.html_report)(capture, view)]
    profile = renderer_of(capture).profile(capture)
    is_plain_rss = isinstance(capture, RssCapture) and not capture.has_stacks
    if is_plain_rss or (not profile.stacks and (capture.items or profile.unit == "calls")):
        raise MemtraceError(
            "This capture has no stacks.",
            "Save it with --stacks and without -c, or use --format text.",
        )
    if form == "pprof":
        return [pprof.pprof_bytes(profile, capture.run)]
    return [top.top_table(profile, view.top) if form == "top" else top.folded_stacks(profile)]

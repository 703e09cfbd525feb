"""Runs an investigation as the shared options say, and prints its report."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from tracer.analysis.checking import FailOn
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.cli.finishing import finish_run
from tracer.cli.options import TraceOptions
from tracer.cli.saving import Saver
from tracer.cli.terminal import terminal
from tracer.process.proc.process import Process
from tracer.render.renderers import renderer_of
from tracer.render.report import text_report
from tracer.render.rss_text import rss_table
from tracer.render.text_layout import lines_of
from tracer.render.view import View
from tracer.session.investigation import Investigation
from tracer.session.loop import Periodic, Trace
from tracer.session.targets import Selection, Targets
from tracer.units import counted

_SAVE_SECONDS = 60
_REDRAW_SECONDS = 1


class _EarlyPrinter:
    """Prints while the trace goes on. With nobody to read it, only a trace that saves goes on."""

    def __init__(self, options: TraceOptions, view: View) -> None:
        self._options = options
        self._view = view
        self.skipped = 0

    def news(self, capture: Capture) -> None:
        self._print(renderer_of(capture).news(capture))

    def has_gone(self) -> bool:
        return terminal.is_unread and not self._options.write

    def report(self, capture: Capture) -> None:
        if terminal.is_backed_up:
            self.skipped += 1
        else:
            self._print(f"[{time.strftime('%H:%M:%S')}]\n{text_report(capture, self._view)}\n")

    def _print(self, text: str) -> None:
        if self._options.as_json:
            terminal.say_lines(text)
        else:
            terminal.report_early(text)


def _draw_table(capture: Capture) -> None:
    assert isinstance(capture, RssCapture)
    terminal.panel = lines_of(rss_table(capture))


def run_trace(
    options: TraceOptions,
    create: Callable[[], Investigation],
    view: View,
    *,
    interval: float | None = None,
    found: tuple[Process, ...] = (),
    live_table: bool = False,
    follow: bool = False,
    fail_on: Collection[FailOn] | None = None,
) -> None:
    selection = Selection(
        options.pids,
        options.names,
        options.command,
        options.wait,
        found,
        options.as_json,
        options.cgroups,
        follow,
    )
    view = replace(view, is_saved=bool(options.write))
    saver = Saver(options.write, force=options.force) if options.write else None
    with contextlib.closing(Targets(selection, terminal.say)) as targets:
        # The probes go before anything that may wait for a disk or a reader.
        with contextlib.closing(create()) as investigation:
            printer = _EarlyPrinter(options, view)
            periodic = [Periodic(interval, printer.report)] if interval else []
            if live_table and terminal.is_live:
                periodic.append(Periodic(_REDRAW_SECONDS, _draw_table))
            if saver:
                seconds = min(interval or _SAVE_SECONDS, _SAVE_SECONDS)
                periodic.append(Periodic(seconds, saver.save_if_idle))
            trace = Trace(investigation, targets, terminal, printer)
            capture = trace.run(options.duration, periodic)
            if saver:
                saver.save(capture)
        if printer.skipped:
            skipped = counted(printer.skipped, "report")
            terminal.say(f"Left out {skipped} of -i, since the output was not being read.")
        finish_run(
            capture, view, saver, as_json=options.as_json, check=options.check, fail_on=fail_on
        )

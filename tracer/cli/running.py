"""Runs an investigation as the shared options say, and prints its report."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from tracer.capture.file import CaptureFile
from tracer.capture.findings import Capture, has_findings
from tracer.capture.rss import RssCapture
from tracer.cli.options import FINDING_STATUS, TraceOptions
from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError
from tracer.render.json_report import json_report
from tracer.render.report import news_text, text_report
from tracer.render.rss_text import rss_table
from tracer.render.view import View
from tracer.session.investigation import Investigation
from tracer.session.loop import Periodic, Trace
from tracer.session.targets import Selection, Targets
from tracer.target.process import Process

_SAVE_SECONDS = 60
_REDRAW_SECONDS = 1


class _Saver:
    """A capture that cannot be saved stops neither the trace nor its report."""

    def __init__(self, path: Path, *, force: bool) -> None:
        self._file = CaptureFile(path, force=force)
        self.failure: MemtraceError | None = None

    def try_to_save(self, capture: Capture, *, is_last: bool = False) -> None:
        try:
            self._file.save(capture)
            self.failure = None
        except MemtraceError as error:
            if not (self.failure or is_last):
                terminal.say(f"{error.cause} Tracing goes on, and saving is tried again.")
            self.failure = error


def _draw_table(capture: Capture) -> None:
    assert isinstance(capture, RssCapture)
    terminal.panel = rss_table(capture)


def run_trace(
    options: TraceOptions,
    create: Callable[[], Investigation],
    view: View,
    *,
    interval: float | None = None,
    found: tuple[Process, ...] = (),
    live_table: bool = False,
) -> None:
    selection = Selection(
        options.pids, options.names, options.command, options.wait, found, options.as_json
    )
    with contextlib.ExitStack() as cleanup:
        saver = _Saver(options.write, force=options.force) if options.write else None
        targets = Targets(selection, terminal.say)
        cleanup.callback(targets.close)
        investigation = create()
        cleanup.callback(investigation.close)

        def print_early(text: str) -> None:
            if options.as_json:
                terminal.say_lines(text)
            else:
                terminal.report([text])
            investigation.is_finished |= terminal.is_unread

        def print_progress(capture: Capture) -> None:
            print_early(f"[{time.strftime('%H:%M:%S')}]\n{text_report(capture, view)}\n")

        periodic = [Periodic(interval, print_progress)] if interval else []
        if live_table and terminal.is_live:
            periodic.append(Periodic(_REDRAW_SECONDS, _draw_table))
        if saver:
            periodic.append(
                Periodic(min(interval or _SAVE_SECONDS, _SAVE_SECONDS), saver.try_to_save)
            )
        capture = Trace(investigation, targets, terminal).run(
            options.duration, periodic, lambda news: print_early(news_text(news))
        )
        if saver:
            saver.try_to_save(capture, is_last=True)
        terminal.report(
            json_report(capture, view) if options.as_json else [text_report(capture, view)]
        )
    if saver and saver.failure:
        raise saver.failure
    if options.check and has_findings(capture):
        raise SystemExit(FINDING_STATUS)

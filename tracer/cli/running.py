"""Runs an investigation as the shared options say, and prints its report."""

import contextlib
import resource
import time
from collections.abc import Callable

from tracer.capture.findings import Capture, has_findings
from tracer.cli.options import FINDING_STATUS, TraceOptions
from tracer.cli.terminal import terminal
from tracer.render.json_report import json_report
from tracer.render.report import news_text, text_report
from tracer.render.view import View
from tracer.session.investigation import Investigation
from tracer.session.loop import Periodic, Trace
from tracer.session.targets import Selection, Targets
from tracer.target.process import Process


def run_trace(
    options: TraceOptions,
    create: Callable[[], Investigation],
    view: View,
    *,
    interval: float | None = None,
    found: tuple[Process, ...] = (),
) -> None:
    selection = Selection(
        options.pids, options.names, options.command, options.wait, found, options.as_json
    )
    with contextlib.ExitStack() as cleanup:
        targets = Targets(selection, terminal.say)
        cleanup.callback(targets.close)
        # Each library and probe takes a descriptor. A launched command keeps its own limit.
        ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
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
        capture = Trace(investigation, targets, terminal).run(
            options.duration, periodic, lambda news: print_early(news_text(news))
        )
        terminal.report(
            json_report(capture, view) if options.as_json else [text_report(capture, view)]
        )
    if options.check and has_findings(capture):
        raise SystemExit(FINDING_STATUS)

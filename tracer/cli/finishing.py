"""The end of every run that makes a capture: its report, its file and its exit status."""

from collections.abc import Collection

from tracer.analysis.checking import FailOn
from tracer.capture.model.run import Capture
from tracer.cli.checking import check_capture
from tracer.cli.saving import Saver
from tracer.cli.terminal import terminal
from tracer.render.json_report import json_report
from tracer.render.report import text_report
from tracer.render.view import View


def finish_run(
    capture: Capture,
    view: View,
    saver: Saver | None,
    *,
    as_json: bool,
    check: bool,
    fail_on: Collection[FailOn] | None = None,
) -> None:
    terminal.report(json_report(capture, view) if as_json else [text_report(capture, view)])
    if saver:
        saver.finish()
    if check:
        check_capture(capture, fail_on)

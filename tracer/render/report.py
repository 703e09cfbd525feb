"""Any capture as a report."""

from dataclasses import replace

from tracer.capture.model.run import Capture
from tracer.render.disclosure import disclosure
from tracer.render.renderers import renderer_of
from tracer.render.run_facts import qualifier_of
from tracer.render.sections import Report
from tracer.render.text_layout import report_text
from tracer.render.view import View


def report_of(capture: Capture, view: View) -> Report:
    report = replace(
        renderer_of(capture).report(capture, view), qualifier=qualifier_of(capture.run)
    )
    if view.is_saved and (hidden := disclosure(capture, report_text(report))):
        return replace(report, sections=(*report.sections, hidden))
    return report


def text_report(capture: Capture, view: View) -> str:
    return report_text(report_of(capture, view))

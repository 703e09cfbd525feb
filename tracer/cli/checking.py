"""The exit status of --check."""

from collections.abc import Collection, Iterable

import click

from tracer.analysis.checking import FailOn, has_findings, why_unchecked
from tracer.capture.model.run import Capture
from tracer.errors import MemtraceError
from tracer.render.caveat_words import describe_caveat

_FINDING_STATUS = 3
_REASONS_SHOWN = 3


def end_check(has_finding: bool, gaps: Iterable[str]) -> None:
    """Returns only if all was checked, and nothing was found."""
    if has_finding:
        raise SystemExit(_FINDING_STATUS)
    if reasons := list(dict.fromkeys(gaps))[:_REASONS_SHOWN]:
        raise MemtraceError(
            f"Not checked, because {'; and '.join(reasons)}.",
            "--check passes only a whole trace. Remove that cause, and trace again.",
        )


def require_check(fail_on: object, *, check: bool) -> None:
    if fail_on and not check:
        raise click.UsageError("--fail-on says what --check fails on. Add --check.")


def check_capture(capture: Capture, fail_on: Collection[FailOn] | None = None) -> None:
    gaps = (describe_caveat(*each) for each in why_unchecked(capture, fail_on))
    end_check(has_findings(capture, fail_on), gaps)

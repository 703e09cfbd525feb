"""The exit status of --check."""

from collections.abc import Iterable

from tracer.errors import MemtraceError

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

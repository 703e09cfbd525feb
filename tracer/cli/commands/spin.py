"""`memtrace spin`."""

from dataclasses import replace

from tracer.cli.options import TraceOptions, payloads_option, trace_command
lazy from tracer.cli.running import run_trace
lazy from tracer.commands.spin.investigation import SpinsInvestigation
lazy from tracer.kernel.requirements import require_tracing
lazy from tracer.recording.spins.busy_threads import busy_processes
lazy from tracer.render.view import View

_SURVEY_SECONDS = 2


@trace_command(needs_target=False)
@payloads_option
def spin(options: TraceOptions, payloads: bool) -> None:
    """Show the loop of a process that burns CPU, and why it ignores SIGTERM.

    With no target, it examines the processes that are burning CPU now, for 2 s.

    \b
    Examples:
      sudo memtrace spin
      sudo memtrace spin -n puppet
    """

    require_tracing()
    found = () if options.has_target else tuple(busy_processes())
    is_survey = not options.has_target and not options.duration
    if is_survey:
        options = replace(options, duration=_SURVEY_SECONDS)
    run_trace(
        options,
        lambda: SpinsInvestigation(announce=not is_survey, payloads=payloads),
        View(),
        found=found,
    )

"""`memtrace forkcrash`."""

from tracer.cli.options import TraceOptions, payloads_option, trace_command
lazy from tracer.cli.running import run_trace
lazy from tracer.commands.forkcrash.investigation import ForksInvestigation
lazy from tracer.kernel.requirements import require_tracing
lazy from tracer.render.view import View


@trace_command()
@payloads_option
def forkcrash(options: TraceOptions, payloads: bool) -> None:
    """Explain why a daemon's children die or hang.

    With -n, it also picks up a daemon that is restarted, and runs until it is stopped.

    \b
    Examples:
      sudo memtrace forkcrash -n sge_execd
      sudo memtrace forkcrash --check -- ./run-tests
    """

    require_tracing()
    run_trace(options, lambda: ForksInvestigation(options.names, payloads=payloads), View())

"""`memtrace syscalls`."""

import click

from tracer.cli.options import TraceOptions, payloads_option, trace_command
lazy from tracer.cli.running import run_trace
lazy from tracer.commands.syscalls.investigation import CallsInvestigation, CallsOptions
lazy from tracer.kernel.requirements import require_tracing
lazy from tracer.recording.syscalls.plans import choose_calls
lazy from tracer.render.view import View


@trace_command()
@click.option("-f", "--follow", is_flag=True, help="Trace its descendants too.")
@click.option(
    "-e",
    "--trace",
    "expressions",
    metavar="CALLS",
    multiple=True,
    help="Only these calls, or classes: file, desc, network, signal, process, memory. "
    "A leading ! leaves them out.",
)
@click.option("--failed", is_flag=True, help="Only the calls that fail.")
@click.option("-k", "--stacks", is_flag=True, help="Show each call's stack.")
@click.option("-c", "--summary", is_flag=True, help="Add the calls up, in place of the stream.")
@payloads_option
def syscalls(
    options: TraceOptions,
    follow: bool,
    expressions: tuple[str, ...],
    failed: bool,
    stacks: bool,
    summary: bool,
    payloads: bool,
) -> None:
    """Show the system calls that a process makes, which fail, and from where.

    \b
    Examples:
      sudo memtrace syscalls -p 812 -e network
      sudo memtrace syscalls -n sge_execd -f --failed -k
      sudo memtrace syscalls -c -- ./server --once
    """

    try:
        chosen = choose_calls(expressions)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="-e") from None
    if options.check and "close" not in chosen:
        raise click.UsageError("--check looks for a double close, and -e leaves out close.")
    require_tracing()
    calls = CallsOptions(
        chosen,
        follow or bool(options.cgroups),
        failed,
        stacks,
        payloads,
        print_calls=not (summary or options.as_json),
        keep_calls=bool(options.as_json or options.write) and not summary,
    )
    run_trace(options, lambda: CallsInvestigation(calls), View(summary=summary))

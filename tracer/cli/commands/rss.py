"""`memtrace rss`."""

import click

from tracer.cli.options import DURATION, TraceOptions, trace_command, view_options
lazy from tracer.cli.running import run_trace
lazy from tracer.commands.rss.faults import FaultsInvestigation
lazy from tracer.commands.rss.investigation import RssInvestigation
lazy from tracer.kernel.requirements import check_proc, require_tracing
lazy from tracer.render.view import View


@trace_command()
@click.option("-i", "--interval", type=DURATION, help="Also print a report this often.")
@click.option(
    "--stacks", is_flag=True, help="Show the code that first touched the new pages. Needs root."
)
@click.option("-f", "--follow", is_flag=True, help="Watch its descendants too, present and future.")
@view_options
def rss(
    options: TraceOptions,
    interval: float | None,
    stacks: bool,
    follow: bool,
    top: int | None,
    sort: str,
) -> None:
    """Show which processes grow, how fast, and in what kind of memory.

    It needs no root for your own processes. With -n it notes restarts, and runs until stopped.

    \b
    Examples:
      memtrace rss -n 'pacemaker*' -d 18h -w night.mtrace
      sudo memtrace rss --stacks -p 812 -d 5m
    """

    if not stacks:
        check_proc()
        run_trace(
            options,
            RssInvestigation,
            View(top, sort),
            interval=interval,
            live_table=True,
            follow=follow,
        )
        return

    require_tracing()
    run_trace(options, FaultsInvestigation, View(top, sort), interval=interval, follow=follow)

"""`memtrace leaks`."""

import math

import click

from tracer.cli.options import DURATION, SIZE, Parsed, TraceOptions, trace_command, view_options


def _parse_overhead(text: str) -> float:
    try:
        percent = math.inf if text.lower() == "off" else float(text.removesuffix("%"))
    except ValueError:
        percent = 0
    if not percent > 0:
        raise ValueError(f"{text!r} is not a share of a CPU. Write it like 20, 20% or off.")
    return percent / 100


@trace_command()
@click.option("-i", "--interval", type=DURATION, help="Also print a report this often.")
@view_options
@click.option(
    "-o",
    "--older",
    type=click.IntRange(0, 10**12),
    default=500,
    metavar="MS",
    help="Leave out blocks younger than this, unless the target has exited.  [default: 500]",
)
@click.option("-z", "--min-size", type=SIZE, help="Track only blocks of at least this size.")
@click.option("-Z", "--max-size", type=SIZE, help="Track only blocks of at most this size.")
@click.option("-a", "--show-allocs", is_flag=True, help="List each block's address and size.")
@click.option("-O", "--obj", metavar="FILE", help="Trace the allocator in this library or program.")
@click.option(
    "--symbols-prefix", default="", metavar="TEXT", help="The prefix of its functions, such as je_."
)
@click.option(
    "--max-overhead",
    type=Parsed("percent|off", _parse_overhead),
    default="50",
    show_default=True,
    help="Stop when the probes take this much of a CPU from an attached process for 5 s.",
)
def leaks(
    options: TraceOptions,
    interval: float | None,
    top: int,
    sort: str,
    older: int,
    min_size: int | None,
    max_size: int | None,
    show_allocs: bool,
    obj: str | None,
    symbols_prefix: str,
    max_overhead: float,
) -> None:
    """Show which code holds the memory that a process allocates.

    \b
    Examples:
      sudo memtrace leaks -p 812 -d 5m
      sudo memtrace leaks -n 'pacemaker*' -i 60
      sudo memtrace leaks --json -- ./server --once
    """
    if min_size is not None and max_size is not None and min_size > max_size:
        raise click.UsageError("--min-size is larger than --max-size, so no block could match.")

    from tracer.cli.running import run_trace
    from tracer.heap.allocators import AllocatorChoice
    from tracer.heap.investigation import HeapInvestigation, HeapOptions
    from tracer.kernel.requirements import require_tracing
    from tracer.render.view import View

    require_tracing()
    heap = HeapOptions(
        AllocatorChoice(obj, symbols_prefix),
        older / 1000,
        min_size,
        max_size,
        show_allocs,
        max_overhead,
    )
    run_trace(options, lambda: HeapInvestigation(heap), View(top, sort), interval=interval)

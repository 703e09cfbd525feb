"""`memtrace leaks`."""

import math
import re
from pathlib import Path

import click

from tracer.cli.options import (
    DURATION,
    SIZE,
    Parsed,
    TraceOptions,
    fail_on_option,
    suppress_option,
    trace_command,
    view_options,
)
lazy from tracer.analysis.checking import FailOn
lazy from tracer.analysis.suppressions import read_rules
lazy from tracer.cli.checking import require_check
lazy from tracer.cli.running import run_trace
lazy from tracer.commands.leaks.investigation import HeapInvestigation
lazy from tracer.commands.leaks.options import HeapOptions
lazy from tracer.kernel.requirements import require_tracing
lazy from tracer.memory.allocators.functions import Signature
lazy from tracer.memory.allocators.search import AllocatorChoice
lazy from tracer.render.view import View

_FAST_SAMPLE, _MAX_SAMPLE = 2**18, 2**30


def _parse_overhead(text: str) -> float:
    try:
        percent = math.inf if text.lower() == "off" else float(text.removesuffix("%"))
    except ValueError:
        percent = 0
    if not percent > 0:
        raise ValueError(f"{text!r} is not a percentage. Write it like 20, 20% or off.")
    return percent / 100


def _parse_function(text: str) -> tuple[str, int]:
    """Returns the name, and the argument's position from 0."""
    match = re.fullmatch(r"([^:\s]+)(?::([1-6]))?", text)
    if not match:
        raise ValueError(f"{text!r} is not a symbol. Write it like pool_alloc, or pool_alloc:2.")
    return match[1], int(match[2] or 1) - 1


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
    "--alloc-fn",
    "alloc_fns",
    type=Parsed("name[:n]", _parse_function),
    multiple=True,
    help="A function of the program's own pool, and which argument is the size (default: 1).",
)
@click.option(
    "--free-fn",
    "free_fns",
    type=Parsed("name[:n]", _parse_function),
    multiple=True,
    help="The function that frees for it, and which argument is the block (default: 1).",
)
@click.option(
    "--fast",
    is_flag=True,
    help="Sample through a gate that is written into the process. It costs almost nothing.",
)
@click.option(
    "--sample",
    type=SIZE,
    help=(
        "Record one block in about this many bytes, and estimate the rest.  [default with "
        "--fast: 256k]"
    ),
)
@click.option("-f", "--follow", is_flag=True, help="Trace its descendants too, present and future.")
@click.option("--pause", is_flag=True, help="Stop the process for the whole of the final scan.")
@click.option("--no-scan", is_flag=True, help="Do not look for lost memory.")
@suppress_option
@fail_on_option
@click.option(
    "--max-overhead",
    type=Parsed("percent|off", _parse_overhead),
    default="33",
    show_default=True,
    help="Take the probes off when they take this much of the time that an attached process has.",
)
def leaks(
    options: TraceOptions,
    interval: float | None,
    top: int | None,
    sort: str,
    older: int,
    min_size: int | None,
    max_size: int | None,
    show_allocs: bool,
    obj: str | None,
    symbols_prefix: str,
    alloc_fns: tuple[tuple[str, int], ...],
    free_fns: tuple[tuple[str, int], ...],
    fast: bool,
    sample: int | None,
    follow: bool,
    pause: bool,
    no_scan: bool,
    suppress: tuple[Path, ...],
    fail_on: frozenset[FailOn] | None,
    max_overhead: float,
) -> None:
    """Show why a process grows: which code loses or keeps the memory, and how fast.

    \b
    Examples:
      sudo memtrace leaks -p 812 -d 5m
      sudo memtrace leaks -n 'pacemaker*' -i 60
      sudo memtrace leaks --fast -n redis-server -d 10m -w redis.mtrace
      sudo memtrace leaks --json -- ./server --once
    """
    if min_size is not None and max_size is not None and min_size > max_size:
        raise click.UsageError("--min-size is larger than --max-size, so no block could match.")
    if pause and no_scan:
        raise click.UsageError("--pause is for the scan, which --no-scan leaves out.")
    if sample is not None and not 0 < sample <= _MAX_SAMPLE:
        raise click.UsageError("--sample takes a size from 1 byte to 1 GiB.")
    if fast and (follow or alloc_fns or obj or symbols_prefix):
        raise click.UsageError(
            "--fast cannot go with -f, -O, --symbols-prefix or --alloc-fn. Use --sample 256k "
            "with those."
        )
    require_check(fail_on, check=options.check)
    follow = follow or bool(options.cgroups and not fast)
    if free_fns and not alloc_fns:
        raise click.UsageError("--free-fn needs an --alloc-fn.")

    pool = (
        *((name, Signature(size=position, may_throw=True)) for name, position in alloc_fns),
        *((name, Signature(block=position)) for name, position in free_fns),
    )
    heap = HeapOptions(
        AllocatorChoice(obj, symbols_prefix, pool),
        older=older / 1000,
        min_size=min_size,
        max_size=max_size,
        list_blocks=show_allocs,
        max_overhead=max_overhead,
        follow=follow,
        scan=not no_scan,
        pause=pause,
        sample=sample or _FAST_SAMPLE * fast,
        fast=fast,
        suppressions=[rule for path in suppress for rule in read_rules(path)],
    )
    require_tracing()
    run_trace(
        options,
        lambda: HeapInvestigation(heap),
        View(top, sort),
        interval=interval,
        follow=follow,
        fail_on=fail_on,
    )

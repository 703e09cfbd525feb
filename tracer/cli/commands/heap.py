"""`memtrace heap`."""

import signal
from pathlib import Path

import click

from tracer.cli.options import cgroups_of, output_options, target_options, view_options
from tracer.cli.terminal import terminal
lazy from tracer.analysis.suppressions import read_rules, suppress_types
lazy from tracer.cli.finishing import finish_run
lazy from tracer.cli.saving import Saver
lazy from tracer.commands.heap.taking import capture_core, capture_processes
lazy from tracer.kernel.requirements import check_proc
lazy from tracer.process.proc.selection import find_by_pid, require_by_name, require_in_cgroups
lazy from tracer.render.view import View
lazy from tracer.session.progress import Progress


@click.command()
@target_options
@click.option(
    "--core",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Read a core file, plain or compressed with zstd, xz or lz4.",
)
@output_options
@click.option(
    "--debug-dir",
    "folders",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    help="A folder with the program and the libraries of the core.",
)
@click.option("--pause", is_flag=True, help="Stop the process for the whole search.")
@click.option(
    "--payloads", is_flag=True, help="Show the first 64 bytes of some blocks. They may be secret."
)
@click.option(
    "--suppress",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="Leave out the lost blocks of the types that this file names.",
)
@view_options
def heap(
    pids: tuple[tuple[int, ...], ...],
    names: tuple[str, ...],
    cgroups: tuple[str, ...],
    units: tuple[str, ...],
    core: Path | None,
    write: Path | None,
    force: bool,
    as_json: bool,
    check: bool,
    folders: tuple[Path, ...],
    pause: bool,
    payloads: bool,
    suppress: tuple[Path, ...],
    top: int | None,
    sort: str,
) -> None:
    """Show what a process holds already, who keeps it, and what is lost.

    It traces nothing, and needs no root for a core or for your own process.

    \b
    Examples:
      sudo memtrace heap -n condor_schedd
      sudo memtrace heap -p 812 -w monday.mtrace
      memtrace heap --core core.schedd.zst
    """
    if bool(core) == bool(pids or names or cgroups or units):
        raise click.UsageError(
            "Say what to read: -p PID, -n NAME, --unit or --cgroup, or else --core FILE."
        )
    rules = [rule for each in suppress for rule in read_rules(each)]
    saver = Saver(write, force=force) if write else None
    progress = Progress()
    progress.display = terminal
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: progress.on_signal())
    if core:
        capture = capture_core(core, folders, progress, payloads=payloads)
    else:
        check_proc()
        found = [*map(find_by_pid, sum(pids, ())), *require_by_name(names)]
        found += require_in_cgroups(cgroups_of(cgroups, units))
        processes = list({each.pid: each for each in found}.values())
        capture = capture_processes(processes, progress, pause=pause, payloads=payloads)
    capture = suppress_types(capture, rules)
    if saver:
        saver.save(capture)
    finish_run(capture, View(top, sort, is_saved=bool(write)), saver, as_json=as_json, check=check)

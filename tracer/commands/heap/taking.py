"""Takes the censuses that the user asked for, and makes one capture of them."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.census import CensusCapture, Fate
from tracer.capture.model.run import Run
from tracer.commands.heap.census import Result
from tracer.errors import MemtraceError
from tracer.process.proc.process import Process
from tracer.session.host import this_host
from tracer.session.progress import Progress
lazy from tracer.commands.heap.from_core import census_of_core
lazy from tracer.commands.heap.live import LiveCensus


def capture_processes(
    processes: Sequence[Process], progress: Progress, *, pause: bool, payloads: bool
) -> CensusCapture:
    """One process that cannot be read does not spoil the others."""
    started, clock = time.time(), time.monotonic()
    results, infos, errors = [], [], []
    with (
        contextlib.closing(LiveCensus(progress, pause=pause, payloads=payloads)) as census,
        progress,
    ):
        for process in processes:
            try:
                results.append(census.take(process))
                infos.append(process.info)
            except MemtraceError as error:
                errors.append(error)
    if not results:
        raise errors[0]
    gaps = tuple(Caveat(CaveatKind.NOT_READ, name=each.cause) for each in errors)
    return _capture(
        Run(started, time.monotonic() - clock, this_host(), tuple(infos), gaps=gaps), results
    )


def capture_core(
    path: Path, folders: Sequence[Path], progress: Progress, *, payloads: bool
) -> CensusCapture:
    started, clock = time.time(), time.monotonic()
    with progress:
        process, notes, result = census_of_core(path, folders, progress, payloads=payloads)
    run = Run(started, time.monotonic() - clock, this_host(), (process,), notes=tuple(notes))
    return _capture(run, [result])


def _capture(run: Run, results: Sequence[Result]) -> CensusCapture:
    groups = (group for _, each in results for group in each)
    # A capture that is too large loses its last groups.
    ranked = sorted(groups, key=lambda each: (each.fate != Fate.LOST, -each.resident))
    return CensusCapture(run, tuple(census for census, _ in results), tuple(ranked))

"""Samples the resident memory of some processes. It reads /proc, and nothing else."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from tracer.analysis.trend import Series, growth_per_second, per_hour
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Resident
from tracer.capture.model.rss import Footprint, Part, RssCapture
from tracer.capture.model.run import Run
from tracer.commands.rss.kinds import (
    by_kind,
    changed_mappings,
    coarse_regions,
)
from tracer.memory.regions import Region, read_regions
from tracer.process.proc.process import Process, Stat
from tracer.process.proc.resident import ResidentReader
from tracer.process.ptrace.launch import Launch
from tracer.session.investigation import Investigation
from tracer.units import counted

_FIRST_SAMPLE_SECONDS = 0.25
_SAMPLES_A_SECOND = 100
# Reading smaps may take this share of a CPU.
_DETAIL_SHARE = 0.001
_MAX_RESTARTS_LISTED, _MAX_EXITED = 20, 200
_NOTABLE_BYTES = 2**22


@dataclass
class _Watched:
    process: Process
    reader: ResidentReader
    samples: Series[Resident]
    earlier_pids: tuple[int, ...]
    latest: tuple[float, Resident]
    first_regions: list[Region] = field(default_factory=list)
    # Kept up now and then, since a process that has exited cannot be asked.
    kinds: tuple[Part, ...] = ()
    mappings: tuple[Part, ...] = ()
    rate: float | None = None
    has_exited: bool = False
    has_execed: bool = False
    has_successor: bool = False
    # It changes at an exec.
    stack_start: int = 0

    @property
    def is_over(self) -> bool:
        return self.has_exited or self.has_execed

    @property
    def has_grown(self) -> bool:
        """Whether it is evidence, which a restart or an exec must not wipe out."""
        footprint = _footprint(self)
        growth = footprint.rss[-1] - footprint.rss[0]
        return footprint.is_growing or growth > max(_NOTABLE_BYTES, footprint.rss[0] / 2)


class RssInvestigation(Investigation):
    """The `rss` command."""

    picks_up_restarts = True

    def __init__(self) -> None:
        super().__init__()
        self._watched: deque[_Watched] = deque()
        self._elapsed = self._next_sample = self._next_detail = 0.0
        self._launched: Process | None = None
        self._gaps: set[Caveat] = set()

    def add(self, process: Process) -> None:
        """A process takes over the row of one of its name that exited, unless that had grown."""
        reader, earlier = ResidentReader(process), tuple[int, ...]()
        latest = self._elapsed, reader.read()
        same_name = (each for each in self._watched if each.process.name == process.name)
        gone = (each for each in same_name if each.process.has_exited and not each.has_successor)
        if old := next(gone, None):
            old.has_successor = True
            earlier = (*old.earlier_pids, old.process.pid)[-_MAX_RESTARTS_LISTED:]
            if not old.has_grown:
                self._watched.remove(old)
        watched = _Watched(process, reader, Series(_FIRST_SAMPLE_SECONDS), earlier, latest)
        watched.samples.add(*latest)
        self._read_details(watched)
        self._watched.append(watched)
        if len(exited := [each for each in self._watched if each.is_over]) > _MAX_EXITED:
            self._watched.remove(exited[0])

    def add_launched(self, launch: Launch) -> None:
        self._launched = launch.process
        super().add_launched(launch)

    def start(self) -> str:
        return "the resident memory"

    def poll(self, elapsed: float) -> None:
        self._elapsed = elapsed
        if elapsed >= self._next_sample:
            self._next_sample = elapsed + len(self._watched) / _SAMPLES_A_SECOND
            self._look_for_children()
            for watched in list(self._watched):
                if self._sample(watched) and watched.samples.is_due(elapsed):
                    watched.samples.add(*watched.latest)
                    watched.rate = None
        if elapsed >= self._next_detail and self._watched:
            start = time.thread_time()
            self._watched.rotate(-1)
            self._read_details(self._watched[-1])
            self._next_detail = elapsed + (time.thread_time() - start) / _DETAIL_SHARE

    def status(self) -> str:
        return counted(len(self._watched), "process", "processes")

    def stop(self) -> None:
        self.settle()

    def settle(self) -> None:
        """Takes a last, whole look at each process."""
        for watched in list(self._watched):
            self._sample(watched)
            self._read_details(watched)
            watched.has_exited |= not watched.has_execed and watched.process.has_exited
            watched.rate = None

    def capture(self, run: Run) -> RssCapture:
        run = replace(run, gaps=(*run.gaps, *self._gaps))
        return RssCapture(run, tuple(map(_footprint, self._watched)))

    def _is_launched(self, process: Process) -> bool:
        return process is self._launched

    def _look_for_children(self) -> None:
        with contextlib.suppress(OSError):
            if self._launched and self._launched.children():
                self._gaps.add(Caveat(CaveatKind.CHILDREN_NOT_WATCHED, self._launched.info))

    def _sample(self, watched: _Watched) -> bool:
        try:
            if not watched.is_over:
                resident = watched.reader.read()
                has_shrunk = resident.anonymous < watched.latest[1].anonymous
                if not (has_shrunk and self._ends_at_exec(watched)):
                    watched.latest = self._elapsed, resident
        except OSError:
            # A thread that execs leaves the process without a main thread for a moment.
            watched.has_exited = watched.process.has_exited
            return False
        return not watched.is_over

    def _ends_at_exec(self, watched: _Watched) -> bool:
        """Whether an exec ends this process's row.

        If it had grown, the new program gets a row of its own.
        """
        before = watched.stack_start
        watched.stack_start = Stat.read(watched.process.live_folder()).stack_start or before
        if before and watched.stack_start != before and watched.has_grown:
            watched.has_execed = watched.has_successor = True
            RssInvestigation.add(self, Process(watched.process.pid))
        return watched.has_execed

    def _read_details(self, watched: _Watched) -> None:
        with contextlib.suppress(OSError):
            if watched.is_over or self._ends_at_exec(watched):
                return
            try:
                regions = read_regions(watched.process)
                watched.process.name = watched.process.read_name()
            except PermissionError:
                regions = coarse_regions(watched.latest[1])
            watched.first_regions = watched.first_regions or regions
            watched.kinds = by_kind(watched.first_regions, regions)
            watched.mappings = changed_mappings(watched.first_regions, regions)


def _footprint(watched: _Watched) -> Footprint:
    times, values = (
        [*watched.samples.times, watched.latest[0]],
        [*watched.samples.values, watched.latest[1]],
    )
    if watched.rate is None:
        sizes = np.array([[each.rss + each.swap for each in values]])
        watched.rate = float(growth_per_second(times, sizes)[0])
    return Footprint(
        watched.process.pid,
        watched.process.name,
        tuple(round(each, 3) for each in times),
        tuple(each.rss for each in values),
        watched.rate > 0,
        per_hour(watched.rate, times),
        watched.kinds,
        watched.mappings,
        watched.earlier_pids,
        watched.has_exited,
        watched.has_execed,
    )

"""Samples the resident memory of some processes. It reads /proc, and nothing else."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tracer.capture.heap import Resident
from tracer.capture.rss import Footprint, Part, RssCapture
from tracer.capture.run import Run
from tracer.capture.trend import Series, growth_per_second, per_hour
from tracer.rss.kinds import Region, by_kind, changed_mappings, coarse_regions, read_regions
from tracer.session.investigation import Investigation
from tracer.target.process import Process
from tracer.target.resident import ResidentReader
from tracer.units import counted

_FIRST_SAMPLE_SECONDS = 0.25
_SAMPLES_A_SECOND = 100
# Reading smaps may take this share of a CPU.
_DETAIL_SHARE = 0.001
_MAX_RESTARTS_LISTED, _MAX_EXITED = 20, 200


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


class RssInvestigation(Investigation):
    def __init__(self) -> None:
        super().__init__()
        self.picks_up_restarts = True
        self._watched: deque[_Watched] = deque()
        self._elapsed = self._next_sample = self._next_detail = 0.0

    def add(self, process: Process) -> None:
        """A process takes over the row of one of its name that has exited."""
        reader, earlier = ResidentReader(process), tuple[int, ...]()
        latest = self._elapsed, reader.read()
        same_name = (each for each in self._watched if each.process.name == process.name)
        if old := next((each for each in same_name if each.process.has_exited), None):
            self._watched.remove(old)
            earlier = (*old.earlier_pids, old.process.pid)[-_MAX_RESTARTS_LISTED:]
        watched = _Watched(process, reader, Series(_FIRST_SAMPLE_SECONDS), earlier, latest)
        watched.samples.add(*latest)
        self._read_details(watched)
        self._watched.append(watched)
        if len(exited := [each for each in self._watched if each.has_exited]) > _MAX_EXITED:
            self._watched.remove(exited[0])

    def start(self) -> str:
        return "the resident memory"

    def poll(self, elapsed: float) -> None:
        self._elapsed = elapsed
        if elapsed >= self._next_sample:
            self._next_sample = elapsed + len(self._watched) / _SAMPLES_A_SECOND
            for watched in self._watched:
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
        for watched in self._watched:
            self._sample(watched)
            self._read_details(watched)
            watched.rate = None

    def capture(self, run: Run) -> RssCapture:
        return RssCapture(run, tuple(map(_footprint, self._watched)))

    def _sample(self, watched: _Watched) -> bool:
        try:
            if not watched.has_exited:
                watched.latest = self._elapsed, watched.reader.read()
        except OSError:
            watched.has_exited = True
        return not watched.has_exited

    def _read_details(self, watched: _Watched) -> None:
        with contextlib.suppress(OSError):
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
    )

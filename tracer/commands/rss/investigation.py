"""Samples the resident memory of some processes. It reads /proc, and attaches nothing."""

import contextlib
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tracer.analysis.accounting import AccountHistory, explain
from tracer.analysis.reading import AccountReading
from tracer.analysis.trend import Series
from tracer.capture.model.account import AccountChange
from tracer.capture.model.heap import Holder, Resident
from tracer.capture.model.rss import Footprint, Part, RssCapture
from tracer.capture.model.run import Run
from tracer.commands.rss.kinds import (
    by_kind,
    changed_mappings,
    coarse_regions,
)
from tracer.memory.live_account import read_account
from tracer.memory.regions import Region, read_regions
from tracer.process.proc.process import Process, Stat
from tracer.process.proc.resident import ResidentReader
from tracer.session.investigation import Investigation
from tracer.units import counted

_FIRST_SAMPLE_SECONDS = 0.25
_SAMPLES_A_SECOND = 100
# Reading smaps may take this share of a CPU.
_DETAIL_SHARE = 0.001
_MAX_RESTARTS_LISTED, _MAX_EXITED = 20, 200
_NOTABLE_BYTES = 2**22
# At each end of the trace, heaps of up to this size are walked, for about this long in all.
_MAX_WALKED_BYTES, _WALKING_SECONDS = 2**30, 1.5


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
    first_account: AccountReading | None = None
    last_account: AccountReading | None = None
    # Until the next sample.
    cached: AccountHistory | None = None
    has_exited: bool = False
    has_execed: bool = False
    has_successor: bool = False
    # It changes at an exec.
    stack_start: int = 0

    @property
    def is_over(self) -> bool:
        return self.has_exited or self.has_execed

    @property
    def history(self) -> AccountHistory:
        self.cached = self.cached or AccountHistory(
            [*self.samples.times, self.latest[0]],
            [*self.samples.values, self.latest[1]],
            self.first_account,
            self.last_account,
        )
        return self.cached

    @property
    def has_grown(self) -> bool:
        """Whether it is evidence, which a restart or an exec must not wipe out."""
        first, last = self.samples.values[0].rss, self.latest[1].rss
        return self.history.is_growing or last - first > max(_NOTABLE_BYTES, first / 2)


class RssInvestigation(Investigation):
    """The `rss` command."""

    picks_up_restarts = minds_children = True

    def __init__(self) -> None:
        super().__init__()
        self._watched: deque[_Watched] = deque()
        self._elapsed = self._next_sample = self._next_detail = 0.0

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

    def start(self) -> str:
        for watched, account in self._accounts(self._watched):
            watched.first_account, watched.cached = account, None
        for watched in list(self._watched):
            if self._sample(watched):
                watched.samples.values[0] = watched.latest[1]
        return "the resident memory"

    def poll(self, elapsed: float) -> None:
        self._elapsed = elapsed
        if elapsed >= self._next_sample:
            self._next_sample = elapsed + len(self._watched) / _SAMPLES_A_SECOND
            for watched in list(self._watched):
                if self._sample(watched) and watched.samples.is_due(elapsed):
                    watched.samples.add(*watched.latest)
                    watched.cached = None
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
            watched.cached = None
        by_growth = sorted(self._watched, key=lambda each: -each.history.private_change)
        for watched, account in self._accounts(by_growth):
            watched.last_account, watched.cached = account, None

    def capture(self, run: Run) -> RssCapture:
        return self._capture(run, ())

    def _capture(self, run: Run, holders: Sequence[Holder]) -> RssCapture:
        by_process: dict[tuple[int, bool], list[Holder]] = defaultdict(list)
        for each in holders:
            by_process[each.pid, bool(each.before_exec)].append(each)
        footprints, judged = [], []
        for watched in self._watched:
            own = by_process.pop((watched.process.pid, watched.has_execed), [])
            account, own = explain(watched.history, own)
            footprints.append(_footprint(watched, account))
            judged += own
        judged += itertools.chain.from_iterable(by_process.values())
        return RssCapture(run, tuple(footprints), tuple(judged))

    def _accounts(self, chosen: Iterable[_Watched]) -> Iterator[tuple[_Watched, AccountReading]]:
        deadline = time.monotonic() + _WALKING_SECONDS
        for watched in chosen:
            is_due = time.monotonic() < deadline and watched.latest[1].private <= _MAX_WALKED_BYTES
            if is_due and not watched.is_over and (account := read_account(watched.process)):
                yield watched, account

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
        elif before and watched.stack_start != before:
            watched.first_account = watched.cached = None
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


def _footprint(watched: _Watched, account: AccountChange) -> Footprint:
    history = watched.history
    rising = [each for each in (account.private, account.shared) if each and each.is_ongoing]
    return Footprint(
        watched.process.pid,
        watched.process.name,
        tuple(round(each, 3) for each in history.times),
        tuple(each.rss for each in history.residents),
        bool(rising),
        sum(each.bytes_per_hour or 0 for each in rising) or None,
        watched.kinds,
        watched.mappings,
        watched.earlier_pids,
        watched.has_exited,
        watched.has_execed,
        account,
    )

"""Notices when the work is done by children that a trace leaves out."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracer.analysis.accounting import LEAST_GROWTH
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.process.proc.process import Process, cpu_seconds
from tracer.process.proc.resident import ResidentReader
from tracer.process.proc.selection import family_of

# Looking may take this share of a CPU.
_SHARE, _LEAST_SECONDS = 0.001, 0.25
_LEAST_CPU_SHARE = 0.01


@dataclass(frozen=True)
class _Use:
    """The CPU time and the private memory of some processes, or how much those have risen."""

    count: int = 0
    cpu_seconds: float = 0
    private: int = 0

    def __add__(self, other: _Use) -> _Use:
        return _Use(
            self.count + other.count,
            self.cpu_seconds + other.cpu_seconds,
            self.private + other.private,
        )


def _rise(first: _Use, last: _Use) -> _Use:
    return _Use(1, last.cpu_seconds - first.cpu_seconds, max(0, last.private - first.private))


class LeftOutChildren:
    """The CPU time and the memory of the targets' descendants, as they are now and then seen."""

    def __init__(self) -> None:
        # For each target, by pid: the first and the last look. The target itself is among them.
        self._looks: dict[Process, dict[int, tuple[_Use, _Use]]] = defaultdict(dict)
        # The children that have gone are only added up, so that a long trace takes no more memory.
        self._gone: dict[Process, _Use] = defaultdict(_Use)
        self._next_look = 0.0

    def poll(self, targets: Sequence[Process], *, is_last: bool = False) -> None:
        if time.monotonic() < self._next_look and not is_last:
            return
        start, pids = time.thread_time(), {each.pid for each in targets}
        for target in targets:
            if children := [each for each in family_of([target]) if each.pid not in pids]:
                self._look(target, children)
        cost = time.thread_time() - start
        self._next_look = time.monotonic() + max(_LEAST_SECONDS, cost / _SHARE)

    def gaps(self, seconds: float, launched: Process | None) -> Iterator[Caveat]:
        for target, looks in self._looks.items():
            rises = {pid: _rise(*each) for pid, each in looks.items()}
            own = rises.pop(target.pid, _Use())
            theirs = sum(rises.values(), self._gone[target])
            is_busy = theirs.cpu_seconds > max(2 * own.cpu_seconds, _LEAST_CPU_SHARE * seconds)
            if is_busy or theirs.private > max(2 * own.private, LEAST_GROWTH):
                figures = theirs.count, theirs.cpu_seconds, theirs.private
                yield Caveat(CaveatKind.BUSY_CHILDREN, target.info, figures=figures)
            elif target is launched:
                yield Caveat(CaveatKind.CHILDREN_NOT_WATCHED, target.info)

    def _look(self, target: Process, children: Sequence[Process]) -> None:
        looks, family = self._looks[target], (target, *children)
        for pid in looks.keys() - {each.pid for each in family}:
            self._gone[target] += _rise(*looks.pop(pid))
        for process in family:
            with contextlib.suppress(OSError):
                now = _Use(1, cpu_seconds(process.pid), ResidentReader(process).read().private)
                looks[process.pid] = looks.get(process.pid, (now, now))[0], now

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
    cpu_seconds: float
    private: int


class LeftOutChildren:
    """The CPU time and the memory of the targets' descendants, as they are now and then seen."""

    def __init__(self) -> None:
        # For each target, by pid: the first and the last look. The target itself is among them.
        self._looks: dict[Process, dict[int, tuple[_Use, _Use]]] = defaultdict(dict)
        self._next_look = 0.0

    def poll(self, targets: Sequence[Process], *, is_last: bool = False) -> None:
        if time.monotonic() < self._next_look and not is_last:
            return
        start, pids = time.thread_time(), {each.pid for each in targets}
        for target in targets:
            children = [each for each in family_of([target]) if each.pid not in pids]
            for process in (target, *children) if children else ():
                with contextlib.suppress(OSError):
                    now = _Use(cpu_seconds(process.pid), ResidentReader(process).read().private)
                    first, _ = self._looks[target].get(process.pid, (now, now))
                    self._looks[target][process.pid] = first, now
        cost = time.thread_time() - start
        self._next_look = time.monotonic() + max(_LEAST_SECONDS, cost / _SHARE)

    def gaps(self, seconds: float, launched: Process | None) -> Iterator[Caveat]:
        for target, looks in self._looks.items():
            cpu = {
                pid: last.cpu_seconds - first.cpu_seconds for pid, (first, last) in looks.items()
            }
            growth = {
                pid: max(0, last.private - first.private) for pid, (first, last) in looks.items()
            }
            own_cpu, own_growth = cpu.pop(target.pid, 0), growth.pop(target.pid, 0)
            figures = _, their_cpu, their_growth = len(cpu), sum(cpu.values()), sum(growth.values())
            is_busy = their_cpu > max(2 * own_cpu, _LEAST_CPU_SHARE * seconds)
            if is_busy or their_growth > max(2 * own_growth, LEAST_GROWTH):
                yield Caveat(CaveatKind.BUSY_CHILDREN, target.info, figures=figures)
            elif target is launched:
                yield Caveat(CaveatKind.CHILDREN_NOT_WATCHED, target.info)

"""Takes the probes off a process that they slow too much, whatever else memtrace is busy with."""

import contextlib
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracer.commands.leaks.attacher import Attacher
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.overhead import OverheadLimit, Spent, cost_seconds
from tracer.kernel.calibration import TrapCosts
from tracer.process.proc.process import Process
from tracer.recording.blocks.tables import NO_USAGE, HeapTables, Usage

_TICK_SECONDS = 0.05
_YOUNG_SECONDS = 1
# One long hold, for a cold cache or the scan of a large child, is no reason to stop.
_LONGEST_CHARGE_SECONDS = 0.3


@dataclass(frozen=True)
class Overload:
    """The cost that made the guard take the probes off a process."""

    process: Process
    attached_root: Process
    share: float
    allocations_per_second: float


class CostGuard:
    """An attached process is judged with its young children, and each older one by itself."""

    def __init__(self, tables: HeapTables, attacher: Attacher, limit: float) -> None:
        self._tables = tables
        self._attacher = attacher
        self._limit = limit
        self._limits: dict[Process, OverheadLimit] = defaultdict(lambda: OverheadLimit(limit))
        self._spent: dict[Process, Spent] = defaultdict(Spent)
        self._held: dict[Process, float] = {}
        # The family whose process memtrace is working on, and since when.
        self._holding: tuple[Process | None, float] = None, 0
        self._charged_until = 0.0
        self._held_lock = threading.Lock()
        self._retired: deque[tuple[Attachment, Usage]] = deque()
        self._usage: dict[int, Usage] = {}
        self._time = time.monotonic()
        self._traps = TrapCosts(0, 0)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.overloads: list[Overload] = []
        # Readable once there is an overload.
        self.ready_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def start(self, traps: TrapCosts) -> None:
        self._traps = traps
        if self._limit < math.inf:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        os.close(self.ready_fd)

    @contextlib.contextmanager
    def charging(self, root: Process | None, since: float) -> Iterator[None]:
        """Counts the time for which a process is held towards its family's cost.

        Holds that overlap count once.
        """
        self._holding = root, max(since, self._charged_until)
        try:
            yield
        finally:
            with self._held_lock:
                if root:
                    self._held[root] = self._held_seconds(root)
                self._holding, self._charged_until = (None, 0), time.monotonic()

    def add_retired(self, heap: Attachment, usage: Usage) -> None:
        """Adds the cost of a child that is gone, perhaps before it was ever measured."""
        if self._thread.is_alive():
            self._retired.append((heap, usage))

    def measure(self) -> list[Overload]:
        """Returns the families that are over the limit now."""
        usage, now = self._tables.usage(), time.monotonic()
        families: dict[Process, Usage] = defaultdict(NO_USAGE.copy)
        roots: dict[Process, Process] = {}
        retired = [self._retired.popleft() for _ in range(len(self._retired))]
        usage = {heap.mm_id: last for heap, last in retired} | usage
        for heap in (*(each for each, _ in retired), *list(self._attacher.heaps.values())):
            if heap.attached_root and not heap.is_cut_off:
                is_young = now - heap.history.entered_at / 1e9 < _YOUNG_SECONDS
                judged = heap.attached_root if is_young else heap.process
                roots[judged] = heap.attached_root
                totals, before = families[judged], self._usage.get(heap.mm_id, NO_USAGE)
                for name, value in usage.get(heap.mm_id, before).items():
                    is_mean = name in ("timed_walks", "walk_ns")
                    totals[name] += value if is_mean else max(0, value - before[name])
        found = []
        for judged, used in families.items():
            with self._held_lock:
                spent, held = self._spent[judged], self._held_seconds(judged)
            spent = self._spent[judged] = replace(
                spent,
                cost=spent.cost + cost_seconds(used, self._traps),
                running=spent.running + used["running_ns"] / 1e9,
                waiting=spent.waiting + used["waiting_ns"] / 1e9,
                held=held,
            )
            if share := self._limits[judged].share_if_tripped(now, spent):
                found.append(
                    Overload(judged, roots[judged], share, used["allocations"] / (now - self._time))
                )
        for gone in self._limits.keys() - families.keys() - set(roots.values()):
            del self._limits[gone], self._spent[gone]
        self._usage, self._time = usage, now
        return found

    def _held_seconds(self, root: Process) -> float:
        holding, since = self._holding
        lately = min(time.monotonic() - since, _LONGEST_CHARGE_SECONDS) if holding is root else 0
        return self._held.get(root, 0) + lately

    def _watch(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            for overload in self.measure():
                self.overloads.append(overload)
                self._attacher.cut_off(overload.attached_root)
                os.eventfd_write(self.ready_fd, 1)

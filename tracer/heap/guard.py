"""Takes the probes off a process that they slow too much, whatever else memtrace is busy with."""

import contextlib
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracer.heap.attachment import Attachment
from tracer.heap.overhead import OverheadGuard, Spent, cost_seconds
from tracer.heap.tables import NO_USAGE, HeapTables, Usage
from tracer.heap.traced import TracedHeap
from tracer.kernel.calibration import TrapCosts
from tracer.target.process import Process

_TICK_SECONDS = 0.05
# One long hold, for a cold cache or the scan of a large child, is no reason to stop.
_LONGEST_CHARGE_SECONDS = 0.3


@dataclass(frozen=True)
class Overload:
    process: Process
    share: float
    allocations_per_second: float


class CostGuard:
    """An attached process and the children that are followed from it are judged together."""

    def __init__(self, tables: HeapTables, attachment: Attachment, limit: float) -> None:
        self._tables = tables
        self._attachment = attachment
        self._limit = limit
        self._guards: dict[Process, OverheadGuard] = defaultdict(lambda: OverheadGuard(limit))
        self._spent: dict[Process, Spent] = defaultdict(Spent)
        self._held: dict[Process, float] = defaultdict(float)
        # The family whose process memtrace is working on, and since when.
        self._holding: tuple[Process | None, float] = None, 0
        self._held_lock = threading.Lock()
        self._retired: deque[TracedHeap] = deque()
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
    def charging(self, root: Process | None) -> Iterator[None]:
        """For the time for which one of its family is held."""
        self._holding = root, time.monotonic()
        try:
            yield
        finally:
            with self._held_lock:
                if root:
                    self._held[root] = self._held_seconds(root)
                self._holding = None, 0

    def settle(self, heap: TracedHeap) -> None:
        """For a child that is gone, perhaps before it was ever measured."""
        if self._thread.is_alive():
            self._retired.append(heap)

    def measure(self) -> list[Overload]:
        """Returns the families that are over the limit now."""
        usage, now = self._tables.usage(), time.monotonic()
        families: dict[Process, Usage] = defaultdict(NO_USAGE.copy)
        retired = [self._retired.popleft() for _ in range(len(self._retired))]
        usage = {heap.image: heap.usage for heap in retired} | usage
        for heap in (*retired, *list(self._attachment.heaps.values())):
            if heap.attached_root and not heap.is_cut_off:
                totals, before = families[heap.attached_root], self._usage.get(heap.image, NO_USAGE)
                for name, value in usage.get(heap.image, before).items():
                    is_mean = name in ("timed_walks", "walk_ns")
                    totals[name] += value if is_mean else max(0, value - before[name])
        found = []
        for root, used in families.items():
            with self._held_lock:
                spent, held = self._spent[root], self._held_seconds(root)
            spent = self._spent[root] = replace(
                spent,
                cost=spent.cost + cost_seconds(used, self._traps),
                running=spent.running + used["running_ns"] / 1e9,
                waiting=spent.waiting + used["waiting_ns"] / 1e9,
                held=held,
            )
            if share := self._guards[root].share_if_tripped(now, spent):
                found.append(Overload(root, share, used["allocations"] / (now - self._time)))
        self._usage, self._time = usage, now
        return found

    def _held_seconds(self, root: Process) -> float:
        holding, since = self._holding
        lately = min(time.monotonic() - since, _LONGEST_CHARGE_SECONDS) if holding is root else 0
        return self._held[root] + lately

    def _watch(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            for overload in self.measure():
                self.overloads.append(overload)
                self._attachment.cut_off(overload.process)
                os.eventfd_write(self.ready_fd, 1)

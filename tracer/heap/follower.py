"""What is done while a launched or followed process is held: at a fork, an exec and its exit."""

import contextlib
import time
from collections import deque
from pathlib import Path

from tracer.capture.heap import HeapActivity, Holder
from tracer.capture.run import ProcessInfo
from tracer.capture.signals import describe_ending
from tracer.errors import MemtraceError
from tracer.heap.accounts import Accounts
from tracer.heap.attachment import Attachment
from tracer.heap.guard import CostGuard
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Hold, Reason
from tracer.target.address_space import NotReady
from tracer.target.process import Process, read_status
from tracer.target.threads import current_wait

_MAX_ENDED_CHILDREN = 1000
# So soon after two forks, the next is likely to wait behind the scan of an exit.
_RUSH_SECONDS = 0.3


class Follower:
    def __init__(
        self,
        kernel: Kernel,
        supervisor: Supervisor,
        attachment: Attachment,
        accounts: Accounts,
        guard: CostGuard,
    ) -> None:
        self._kernel = kernel
        self._supervisor = supervisor
        self._attachment = attachment
        self._heaps = attachment.heaps
        self._accounts = accounts
        self._guard = guard
        # The target that each escorted process is descended from, if that was attached to.
        self._roots: dict[int, Process | None] = {}
        # The followed children that have exited, if they left anything, and how many did not.
        self.ended: list[tuple[ProcessInfo, list[Holder], HeapActivity]] = []
        self.ended_unlisted = 0
        # How many ran on from a fork or an exec with no probes.
        self.missed = 0
        self._last_forks = deque([0.0, 0.0], 2)

    @property
    def has_followed(self) -> bool:
        return bool(self.ended or self.ended_unlisted)

    def poll(self) -> None:
        for hold in self._supervisor.holds():
            heap = self._heaps.get(hold.pid) or self._heaps.get(hold.parent)
            root = self._roots[hold.pid] = heap.attached_root if heap else self._root_of(hold)
            delays_work = root and self._delays_work(hold)
            with self._guard.charging(root if delays_work else None, hold.started):
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    if hold.reason == Reason.EXIT:
                        self._on_exit(hold)
                    elif not (heap and heap.is_cut_off):
                        self._on_start(hold, root)
                has_lasted = self.release(hold)
            self.missed += hold.reason != Reason.EXIT and not has_lasted
        for heap in [each for each in self._heaps.values() if each.has_leak_sanitizer]:
            if heap.is_followed and heap.process.has_exited:
                self._accounts.read_usage()
                heap.not_scanned = "LeakSanitizer fails under ptrace"
                self._retire(heap, "exited")

    def release(self, hold: Hold) -> bool:
        """Returns whether it had lasted until now."""
        heap = self._heaps.get(hold.pid) if hold.reason == Reason.EXEC else None
        return self._supervisor.release(hold, for_good=bool(heap and not self.may_escort(heap)))

    def may_escort(self, heap: TracedHeap) -> bool:
        if heap.has_leak_sanitizer:
            self._attachment.notes.add(
                f"{heap.process} has LeakSanitizer, which fails under ptrace. So it is not scanned "
                "as it exits, and its children are not followed."
            )
        return not heap.has_leak_sanitizer

    def _delays_work(self, hold: Hold) -> bool:
        if hold.reason == Reason.FORK:
            self._last_forks.append(time.monotonic())
        is_rush = time.monotonic() < self._last_forks[0] + _RUSH_SECONDS
        return hold.reason != Reason.EXIT or is_rush or _is_awaited(hold.pid)

    def _root_of(self, hold: Hold) -> Process | None:
        return self._roots.get(hold.pid) or self._roots.get(hold.parent)

    def _on_start(self, hold: Hold, root: Process | None) -> None:
        heap = self._heaps.get(hold.pid)
        if heap and heap.is_followed and heap.process.has_exited:
            self._retire(heap, "exited")
            heap = None
        heap = heap or TracedHeap(Process(hold.pid), root, is_followed=True)
        parent, is_held = self._heaps.get(hold.parent), hold.seconds is None
        try:
            if hold.reason == Reason.EXEC or not (parent and is_held):
                self._attachment.attach(heap, hold if is_held else None)
            # The child of a vfork borrows its parent's memory until it execs.
            elif self._kernel.describe(heap.process.folder).image != parent.image:
                self._attachment.attach_child(heap, parent)
            if heap.gate:
                heap.gate.poll()
        except NotReady:
            self._attachment.attach_later(heap)
        except MemtraceError as error:
            heap.is_blind = True
            self.missed += 1
            self._attachment.notes.add(f"Not traced: {error.cause}")

    def _on_exit(self, hold: Hold) -> None:
        del self._roots[hold.pid]
        heap = self._heaps.get(hold.pid)
        if not heap or heap.final:
            return
        self._accounts.scan_at_exit(heap, hold)
        if heap.is_followed:
            self._retire(heap, describe_ending(hold.wait_status))
        else:
            heap.final = self._accounts.report_on(heap, has_exited=True)
            self._attachment.detach(heap)

    def _retire(self, heap: TracedHeap, ending: str) -> None:
        """A child is listed if it lost anything, or may have, or was killed while it held some."""
        found, has_blocks = heap.reachability, bool(heap.usage["blocks"])
        has_lost = found.unreached.any() if found else has_blocks
        if not (has_lost or (has_blocks and ending.startswith("was killed"))):
            self.ended_unlisted += 1
        elif len(self.ended) < _MAX_ENDED_CHILDREN:
            holders, activity = self._accounts.report_on(heap, has_exited=True)
            ending = self._kernel.describe_ending(heap.process.pid) or ending
            info = ProcessInfo(heap.process.pid, heap.process.name, ending=ending)
            self.ended.append((info, holders, activity))
        else:
            self._kernel.control.dropped_allocations += heap.usage["blocks"]
        self._attachment.forget(heap)
        self._guard.settle(heap)


def _is_awaited(pid: int) -> bool:
    """Whether a thread of its parent does nothing until a child has gone."""
    with contextlib.suppress(OSError):
        parent = Process(int(read_status(Path(f"/proc/{pid}"))["PPid"]))
        waits = map(current_wait, parent.threads())
        return any(each and each.name in ("wait4", "waitid") for each in waits)
    return False

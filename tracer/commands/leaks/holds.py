"""What is done while a launched or followed process is held: at a fork, an exec and its exit."""

import contextlib
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.processes import Ending, ProcessInfo
from tracer.commands.leaks.attacher import Attacher
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.guard import CostGuard
from tracer.commands.leaks.options import HeapOptions
from tracer.commands.leaks.reader import HeapReader
from tracer.commands.leaks.results import HeapResult, result_of
from tracer.commands.leaks.scanning import HeapScanner, ScanOutcome
from tracer.errors import MemtraceError
from tracer.process.proc.address_space import NotReady
from tracer.process.proc.process import Process, read_status
from tracer.process.proc.threads import current_wait
from tracer.process.ptrace.holds import Hold, Reason
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.blocks.tables import Usage
from tracer.recording.channel import KernelChannel

_MAX_ENDED_CHILDREN = 1000
# So soon after two forks, the next is likely to wait behind the scan of an exit.
_RUSH_SECONDS = 0.3


class HoldHandler:
    """Answers the supervisor's holds, and keeps the results of the processes that end."""

    def __init__(
        self,
        kernel: KernelChannel,
        supervisor: PtraceSupervisor,
        attacher: Attacher,
        reader: HeapReader,
        scanner: HeapScanner,
        guard: CostGuard,
        options: HeapOptions,
    ) -> None:
        self._kernel = kernel
        self._supervisor = supervisor
        self._attacher = attacher
        self._heaps = attacher.heaps
        self._reader = reader
        self._scanner = scanner
        self._guard = guard
        self._options = options
        # The target that each supervised process is descended from, if that was attached to.
        self._roots: dict[int, Process | None] = {}
        # The followed children that have exited, if they left anything, and how many did not.
        self.ended: list[tuple[ProcessInfo, HeapResult]] = []
        self.ended_unlisted = 0
        # By mm_id: what each target held at its exit.
        self.final: dict[int, HeapResult] = {}
        # How many ran on from a fork or an exec with no probes.
        self._missed = 0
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
            self._missed += hold.reason != Reason.EXIT and not has_lasted
        for heap in [each for each in self._heaps.values() if each.has_leak_sanitizer]:
            if heap.is_followed and heap.process.has_exited:
                outcome = ScanOutcome(not_scanned=Caveat(CaveatKind.SANITIZER_FORBIDS))
                self._retire(heap, self._reader.usage(heap), outcome, Ending())

    def stop(self) -> None:
        """Handles the last holds, and lets every process go."""
        self.poll()
        self._missed += self._supervisor.stop_supervising()
        self._supervisor.let_go()

    def gaps(self) -> list[Caveat]:
        return [Caveat(CaveatKind.LATE, figures=(self._missed,))] * bool(self._missed)

    def release(self, hold: Hold) -> bool:
        """Returns whether it had lasted until now."""
        heap = self._heaps.get(hold.pid) if hold.reason == Reason.EXEC else None
        return self._supervisor.release(hold, for_good=bool(heap and not self.can_supervise(heap)))

    def can_supervise(self, heap: Attachment) -> bool:
        if heap.has_leak_sanitizer:
            self._attacher.notes.add(Caveat(CaveatKind.HAS_LEAK_SANITIZER, heap.process.info))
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
            self._retire(heap, self._reader.usage(heap), ScanOutcome(), Ending())
            heap = None
        heap = heap or self._attacher.new_attachment(Process(hold.pid), root, is_followed=True)
        parent, is_held = self._heaps.get(hold.parent), hold.seconds is None
        try:
            if hold.reason == Reason.EXEC or not (parent and is_held):
                self._attacher.attach(heap, hold if is_held else None)
            # The child of a vfork borrows its parent's memory until it execs.
            elif self._kernel.describe(heap.process.folder).mm_id != parent.mm_id:
                self._attacher.attach_child(heap, parent)
            heap.source.poll()
        except NotReady:
            self._attacher.attach_later(heap)
        except MemtraceError as error:
            self._missed += 1
            self._attacher.give_up(heap, Caveat(CaveatKind.NOT_TRACED, name=error.cause))

    def _on_exit(self, hold: Hold) -> None:
        del self._roots[hold.pid]
        heap = self._heaps.get(hold.pid)
        if not heap or heap.is_detached:
            return
        usage = self._reader.usage(heap)
        outcome = self._scanner.scan_at_exit(heap, usage, hold)
        if heap.is_followed:
            self._retire(heap, usage, outcome, Ending.of(hold.wait_status))
        else:
            result = self._last_result(heap, outcome)
            self.final[heap.mm_id] = result
            self._attacher.detach(heap)

    def _retire(self, heap: Attachment, usage: Usage, outcome: ScanOutcome, ending: Ending) -> None:
        """Lists a child if it lost anything, or may have, or was killed while it held some."""
        found, has_blocks = outcome.reachability, bool(usage["blocks"])
        has_lost = found.unreached.any() if found else has_blocks
        if not (has_lost or (has_blocks and ending.signal)):
            self.ended_unlisted += 1
        elif len(self.ended) < _MAX_ENDED_CHILDREN:
            result = self._last_result(heap, outcome)
            ending = self._kernel.ending_of(heap.process.pid) or ending
            self.ended.append((replace(heap.process.info, ending=ending), result))
        else:
            self._kernel.count_dropped(allocations=usage["blocks"])
        self._attacher.forget(heap)
        self._guard.add_retired(heap, usage)

    def _last_result(self, heap: Attachment, outcome: ScanOutcome) -> HeapResult:
        return result_of(self._reader.read(heap, outcome, is_exiting=True), self._options)


def _is_awaited(pid: int) -> bool:
    """Whether a thread of its parent does nothing until a child has gone."""
    with contextlib.suppress(OSError):
        parent = Process(int(read_status(Path(f"/proc/{pid}"))["PPid"]))
        waits = map(current_wait, parent.threads())
        return any(each and each.name in ("wait4", "waitid") for each in waits)
    return False

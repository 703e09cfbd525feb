"""Traces the heaps of some processes, from attaching the probes to the capture."""

import time
from dataclasses import replace

from tracer.capture.heap import HeapCapture
from tracer.capture.run import ProcessInfo, Run
from tracer.capture.sampling import DISTANCES, sample_distances
from tracer.capture.suppressions import suppress
from tracer.errors import MemtraceError
from tracer.heap.accounts import Accounts
from tracer.heap.attachment import Attachment
from tracer.heap.follower import Follower
from tracer.heap.options import HeapOptions
from tracer.heap.overhead import GUARD_SECONDS, OverheadGuard
from tracer.heap.tables import HEAP_FILES, HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.scan.scanner import Scanner
from tracer.session.investigation import Investigation
from tracer.stacks.collector import StackCollector
from tracer.target.escort import Escort, load_libraries
from tracer.target.launch import Launch
from tracer.target.loader import require_64_bit
from tracer.target.process import Process
from tracer.units import counted, format_size

_USAGE_SECONDS = 0.2


class HeapInvestigation(Investigation):
    def __init__(self, options: HeapOptions) -> None:
        super().__init__()
        self._options = options
        self._kernel = kernel = Kernel(HEAP_FILES)
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._attachment = Attachment(kernel, self._stacks, self._tables, options.allocator)
        self._heaps = self._attachment.heaps
        self._accounts = Accounts(kernel, self._stacks, self._tables, self._attachment, options)
        self._follower = Follower(kernel, self._stacks, self._attachment, self._accounts, options)
        self._escort = Escort(self._follower, follow_forks=options.follow)
        self._launch: Launch | None = None
        self._usage_time = self._allocation_rate = 0.0
        self._overload_notes: list[str] = []
        self.ready_fds = [kernel.ready_fd]
        kernel.control.sample_rate, kernel.control.has_gate = options.sample, options.fast
        with kernel.maps["distances"].memory(0, 8 * DISTANCES) as memory:
            memory[:] = sample_distances(options.sample).tobytes()
        kernel.control.min_size = options.min_size or 0
        kernel.control.max_size = -1 if options.max_size is None else options.max_size

    def add(self, process: Process) -> None:
        heap = TracedHeap(process, OverheadGuard(self._options.max_overhead))
        self._attachment.attach(heap)
        if heap.go and not heap.go.read(0) and not heap.allocators:
            del self._heaps[process.pid]
            raise _unreadable_go(heap)

    def add_launched(self, launch: Launch) -> None:
        require_64_bit(launch.process)
        load_libraries(launch.process, launch.tracee)
        self._attachment.attach(TracedHeap(launch.process), held=launch.tracee)
        self._launch = launch

    def start(self) -> str:
        for heap in self._heaps.values():
            if heap.guard and self._options.follow:
                try:
                    self._escort.seize(heap.process)
                except PermissionError:
                    raise MemtraceError(
                        f"-f holds each new child with ptrace, and a debugger has {heap.process}.",
                        "Detach the debugger, or leave out -f.",
                    ) from None
        if self._launch:
            self._escort.adopt(self._launch.hand_over())
        self._accounts.started_at = time.monotonic_ns()
        self._accounts.take_samples()
        self._kernel.control.recording = True
        self._attachment.poll()
        return "the heap"

    def poll(self, elapsed: float) -> None:
        self._escort.poll()
        self._kernel.dispatch()
        self._attachment.poll()
        if elapsed - self._usage_time < _USAGE_SECONDS:
            return
        before = self._accounts.total("allocations")
        self._accounts.read_usage()
        self._allocation_rate = max(0, self._accounts.total("allocations") - before) / (
            elapsed - self._usage_time
        )
        self._usage_time = elapsed
        self._tables.sweep()
        self._tables.make_room()
        self._accounts.take_samples()
        for heap in self._heaps.values():
            if heap.guard and (
                share := heap.guard.share_if_tripped(elapsed, self._accounts.cost(heap))
            ):
                self.is_finished = True
                self._overload_notes.append(
                    f"Tracing stopped early: the probes took {share:.0%} of a CPU from "
                    f"{heap.process} for {GUARD_SECONDS} s, at {self._allocation_rate:,.0f} "
                    "allocations a second."
                )

    def has_descendants(self) -> bool:
        return any(not heap.process.has_exited for heap in self._heaps.values())

    def status(self) -> str:
        heaps = self._heaps.values()
        outstanding = sum(
            self._tables.level(h.image).bytes + (h.go.bytes if h.go else 0) for h in heaps
        )
        return f"{self._allocation_rate:,.0f} allocations/s  {format_size(outstanding)} outstanding"

    def stop(self) -> None:
        self._accounts.stopped_at = time.monotonic_ns()
        self._escort.release()
        # The probes stay for the scan, which must know of every block that is freed during it.
        for heap in self._heaps.values():
            self._accounts.scan(
                heap, Scanner.scan_paused if self._options.pause else Scanner.scan_gently
            )
        self._kernel.control.recording = False
        for heap in self._heaps.values():
            self._attachment.detach(heap)

    def capture(self, run: Run) -> HeapCapture:
        options, heaps = self._options, self._heaps.values()
        followed = [ProcessInfo(h.process.pid, h.process.name) for h in heaps if h.is_followed]
        results = [heap.final or self._accounts.report_on(heap) for heap in heaps]
        if (
            self._accounts.stopped_at
            and heaps
            and all(h.go and h.go.problem and not h.allocators for h in heaps)
        ):
            raise _unreadable_go(next(iter(heaps)))
        results += [(holders, activity) for _, holders, activity in self._follower.ended]
        notes = [
            *self._overload_notes,
            *run.notes,
            *self._attachment.notes,
            *self._stacks.modules.notes(),
        ]
        if self._follower.ended_unlisted:
            children = counted(self._follower.ended_unlisted, "child", "children")
            notes.append(f"{children} exited with nothing lost, and are not listed.")
        run = replace(
            run,
            processes=(*run.processes, *followed, *(info for info, _, _ in self._follower.ended)),
            dropped=self._kernel.dropped(),
            notes=tuple(dict.fromkeys(notes)),
        )
        holders = tuple(holder for each, _ in results for holder in each)
        activity = tuple(each for _, each in results)
        limits = (options.older, options.min_size, options.max_size)
        capture = HeapCapture(
            run, holders, activity, *limits, overloaded=self.is_finished, sample=options.sample
        )
        return suppress(capture, options.suppressions)

    def close(self) -> None:
        self._escort.release()
        self._attachment.close()
        self._kernel.close()


def _unreadable_go(heap: TracedHeap) -> MemtraceError:
    assert heap.go
    return MemtraceError(
        f"The Go heap of {heap.process} cannot be read, because {heap.go.problem}.",
        "`sudo memtrace rss --stacks` shows which code touches new memory, in any program.",
    )

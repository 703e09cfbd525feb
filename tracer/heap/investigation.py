"""Traces the heaps of some processes, from attaching the probes to the capture."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracer.allocators.search import NoAllocator
from tracer.capture.heap import HeapCapture
from tracer.capture.run import ProcessInfo, Run
from tracer.capture.sampling import DISTANCES, sample_distances
from tracer.capture.suppressions import suppress
from tracer.errors import MemtraceError
from tracer.heap.accounts import Accounts
from tracer.heap.attachment import Attachment
from tracer.heap.follower import Follower
from tracer.heap.guard import CostGuard
from tracer.heap.options import HeapOptions
from tracer.heap.tables import HEAP_FILES, HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.btf import running_kernel_types
from tracer.kernel.tracing import Kernel
from tracer.session.investigation import Investigation
from tracer.stacks.collector import StackCollector
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Escorting, Hold
from tracer.target.address_space import NotReady
from tracer.target.launch import Launch
from tracer.target.process import Process
from tracer.units import counted, format_size

_USAGE_SECONDS = 0.2
# How long an attach is tried again, for a process that is young or keeps calling exec.
_SETTLING_SECONDS, _RETRY_SECONDS = 2.5, 0.001
_YOUNG_SECONDS = 1
# A running daemon's child waits no longer than this for a memtrace that is busy or stuck.
_PATIENCE_SECONDS = 0.5


class HeapInvestigation(Investigation):
    def __init__(self, options: HeapOptions) -> None:
        super().__init__()
        self._options = options
        self._kernel = kernel = Kernel(HEAP_FILES)
        self._stacks = stacks = StackCollector(kernel)
        self._tables = tables = HeapTables(kernel)
        self._supervisor = supervisor = Supervisor()
        self._attachment = attachment = Attachment(kernel, stacks, tables, supervisor, options)
        self._heaps = attachment.heaps
        self._accounts = Accounts(
            kernel, stacks, tables, attachment, supervisor, options, self.progress
        )
        self._guard = CostGuard(tables, attachment, options.max_overhead)
        self._follower = Follower(kernel, supervisor, attachment, self._accounts, self._guard)
        self._first_hold: Hold | None = None
        # For each process that was attached to.
        self._older_children: dict[Process, list[int]] = {}
        self._usage_time = self._allocation_rate = 0.0
        self.ready_fds = [kernel.ready_fd, supervisor.ready_fd, self._guard.ready_fd]
        kernel.control.sample_rate, kernel.control.has_gate = options.sample, options.fast
        with kernel.maps["distances"].memory(0, 8 * DISTANCES) as memory:
            memory[:] = sample_distances(options.sample).tobytes()
        kernel.control.min_size = options.min_size or 0
        kernel.control.max_size = -1 if options.max_size is None else options.max_size

    def add(self, process: Process) -> None:
        heap, deadline = TracedHeap(process, process), time.monotonic() + _SETTLING_SECONDS
        while True:
            is_young = process.age < _YOUNG_SECONDS
            try:
                self._attachment.attach(heap)
                if not heap.go or heap.go.read(0) or heap.allocators:
                    return
                if not is_young:
                    del self._heaps[process.pid]
                    raise _unreadable_go(heap)
            except NoAllocator:
                if not is_young:
                    raise
            except NotReady as error:
                if time.monotonic() > deadline:
                    self._attachment.notes.add(f"{error.cause} It is traced once it settles.")
                    self._attachment.attach_later(heap)
                    return
            time.sleep(_RETRY_SECONDS)

    def add_launched(self, launch: Launch) -> None:
        self._first_hold = self._supervisor.start_command(launch, Escorting(self._options.follow))
        self._attachment.attach(TracedHeap(launch.process), self._first_hold)

    def start(self) -> str:
        attached = [heap.process for heap in self._heaps.values() if heap.attached_root]
        for process in attached:
            with contextlib.suppress(OSError):
                self._older_children[process] = process.children()
        if attached:
            self._guard.start(self._accounts.trap_costs)
        for process in attached if self._options.follow else ():
            try:
                if self._follower.may_escort(self._heaps[process.pid]):
                    self._supervisor.escort(process, Escorting(True, _PATIENCE_SECONDS))
            except PermissionError:
                raise MemtraceError(
                    f"-f holds each new child with ptrace, and a debugger has {process}.",
                    "Detach the debugger, or leave out -f.",
                ) from None
            except (ProcessLookupError, FileNotFoundError):
                continue
        # The scan must begin as soon as the trace ends.
        if self._options.scan:
            running_kernel_types()
        self._accounts.started_at = time.monotonic_ns()
        self._accounts.take_samples()
        self._kernel.control.recording = True
        self._attachment.poll()
        return "the heap"

    def poll(self, elapsed: float) -> None:
        if self._first_hold:
            self._follower.release(self._first_hold)
            self._first_hold = None
        self._follower.poll()
        self._kernel.dispatch()
        self._attachment.poll()
        self.is_finished |= bool(self._guard.overloads)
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

    def needs_attention(self) -> bool:
        return bool(self._guard.measure())

    def ending_of(self, process: Process) -> str | None:
        return self._kernel.describe_ending(process.pid)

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
        self._follower.poll()
        self._follower.missed += self._supervisor.stop_escorting()
        self._supervisor.let_go()
        self._kernel.dispatch()
        self._attachment.poll()
        # The probes stay for the scan, which must know of every block that is freed during it.
        for heap in self._heaps.values():
            self._accounts.scan_running(heap)
        self._kernel.control.recording = False
        self._kernel.control.dropped_allocations += self._tables.calls_that_returned_elsewhere()
        for heap in self._heaps.values():
            self._attachment.detach(heap)

    def capture(self, run: Run) -> HeapCapture:
        self._kernel.dispatch()
        options, follower = self._options, self._follower
        heaps = [*self._attachment.before_exec.heaps, *self._heaps.values()]
        results = [heap.final or self._accounts.report_on(heap) for heap in heaps]
        if (
            self._accounts.stopped_at
            and heaps
            and all(h.go and h.go.problem and not h.allocators for h in heaps)
        ):
            raise _unreadable_go(heaps[0])
        results += [(holders, activity) for _, holders, activity in follower.ended]
        followed = {
            heap.process.pid: ProcessInfo(
                heap.process.pid, heap.process.name, ending=self.ending_of(heap.process)
            )
            for heap in heaps
            if heap.is_followed
        } | {info.pid: info for info, _, _ in follower.ended}
        gaps = [
            f"{h.process} was not traced to the end" for h in self._heaps.values() if h.is_blind
        ]
        gaps += self._unseen(heaps)
        if follower.missed:
            missed = counted(follower.missed, "fork or exec", "forks or execs")
            gaps.append(f"memtrace was late for {missed}, and calls just after went unseen")
        run = replace(
            run,
            processes=(*run.processes, *followed.values()),
            dropped=self._kernel.dropped(),
            notes=tuple(dict.fromkeys(self._notes(run))),
            gaps=(*run.gaps, *gaps),
        )
        holders = tuple(holder for each, _ in results for holder in each)
        activity = tuple(each for _, each in results)
        limits = (options.older, options.min_size, options.max_size)
        overloaded = bool(self._guard.overloads)
        capture = HeapCapture(
            run, holders, activity, *limits, overloaded=overloaded, sample=options.sample
        )
        capture = replace(capture, unlisted_children=follower.ended_unlisted)
        return suppress(capture, options.suppressions)

    def close(self) -> None:
        self._guard.close()
        self._supervisor.close()
        self._attachment.close()
        self._kernel.close()

    def _unseen(self, heaps: Sequence[TracedHeap]) -> Iterator[str]:
        """A process that only waits for its children says nothing about them."""
        traced = {heap.process.pid for heap in heaps}
        for process, children in self._older_children.items():
            if untraced := len(set(children) - traced):
                older = counted(untraced, "child", "children")
                yield f"{process} had {older} from before the trace (give their pids too)"
        for heap in heaps:
            if self._options.follow and heap.has_leak_sanitizer and heap.children:
                yield f"the children of {heap.process} were not followed"
        is_idle = not any(heap.usage["allocations"] or heap.go for heap in heaps)
        if is_idle and self._older_children and not self._follower.has_followed:
            yield "the probes saw no allocation"

    def _notes(self, run: Run) -> Iterator[str]:
        for each in self._guard.overloads:
            yield (
                f"Tracing stopped early: it took {min(1, each.share):.0%} of the time that "
                f"{each.process} had, at {each.allocations_per_second:,.0f} allocations a second."
            )
        yield from (*run.notes, *self._attachment.notes, *self._attachment.before_exec.notes())
        yield from self._stacks.modules.notes()
        if self._follower.ended_unlisted:
            children = counted(self._follower.ended_unlisted, "child", "children")
            yield f"{children} exited with nothing lost, and are not listed."


def _unreadable_go(heap: TracedHeap) -> MemtraceError:
    assert heap.go
    return MemtraceError(
        f"The Go heap of {heap.process} cannot be read, because {heap.go.problem}.",
        "`sudo memtrace rss --stacks` shows which code touches new memory, in any program.",
    )

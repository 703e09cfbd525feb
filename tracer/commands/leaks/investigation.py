"""Traces the heaps of some processes, from attaching the probes to the capture."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracer.analysis.suppressions import suppress
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import HeapCapture, Holder
from tracer.capture.model.processes import Ending
from tracer.capture.model.run import Run
from tracer.commands.leaks.after_guard import FaultFallback
from tracer.commands.leaks.attacher import Attacher
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.guard import CostGuard
from tracer.commands.leaks.holds import HoldHandler
from tracer.commands.leaks.options import HeapOptions
from tracer.commands.leaks.reader import HeapReader
from tracer.commands.leaks.results import HeapResult, result_of
from tracer.commands.leaks.scanning import HeapScanner, ScanOutcome
from tracer.errors import MemtraceError
from tracer.kernel.btf import running_kernel_types
from tracer.memory.allocators.search import NoAllocator
from tracer.memory.sources.uprobes import sample_in_kernel
from tracer.process.proc.address_space import NotReady
from tracer.process.proc.process import Process, read_status
from tracer.process.ptrace.holds import Hold, HoldPolicy
from tracer.process.ptrace.launch import Launch
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.blocks.tables import HEAP_FILES, NO_USAGE, HeapTables
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector
from tracer.render.caveat_words import describe_caveat
from tracer.session.investigation import Investigation
from tracer.session.progress import Interrupted
from tracer.units import format_size

_USAGE_SECONDS = 0.2
# How long an attach is tried again, for a process that is young or keeps calling exec.
_SETTLING_SECONDS, _RETRY_SECONDS = 2.5, 0.001
_YOUNG_SECONDS = 1
# A running daemon's child waits no longer than this for a memtrace that is busy or stuck.
_MAX_HOLD_SECONDS = 0.5


class HeapInvestigation(Investigation):
    """The `leaks` command."""

    minds_children = True

    def __init__(self, options: HeapOptions) -> None:
        super().__init__()
        self._options = options
        self._kernel = kernel = KernelChannel(HEAP_FILES)
        self._stacks = stacks = StackCollector(kernel)
        self._tables = tables = HeapTables(kernel)
        self._supervisor = supervisor = PtraceSupervisor()
        self._attacher = attacher = Attacher(kernel, stacks, tables, supervisor, options)
        self._heaps = attacher.heaps
        functions = attacher.probes.functions
        self._reader = HeapReader(kernel, stacks, tables, functions, options)
        self._scanner = HeapScanner(
            kernel, stacks, tables, functions, supervisor, options, self.progress
        )
        self._guard = CostGuard(tables, attacher, options.max_overhead)
        self._holds = HoldHandler(
            kernel, supervisor, attacher, self._reader, self._scanner, self._guard, options
        )
        self._fallback = FaultFallback(options.max_overhead)
        self._has_announced_overload = False
        # By mm_id.
        self._scans: dict[int, ScanOutcome] = {}
        self._first_hold: Hold | None = None
        # For each process that was attached to.
        self._older_children: dict[Process, list[int]] = {}
        self._usage_time = self._allocation_rate = 0.0
        self._allocations = 0
        self.ready_fds = [kernel.ready_fd, supervisor.ready_fd, self._guard.ready_fd]
        max_size = -1 if options.max_size is None else options.max_size
        kernel.configure(
            sample_rate=options.sample, min_size=options.min_size or 0, max_size=max_size
        )
        if options.sample and not options.fast:
            sample_in_kernel(kernel, options.sample)

    def add(self, process: Process) -> None:
        heap = self._attacher.new_attachment(process, process)
        self._attach(heap)
        if self._kernel.is_recording:
            self._supervise(heap)
            self._open_account(heap)

    def is_descendant(self, process: Process) -> bool:
        if (heap := self._heaps.get(process.pid)) and not heap.process.has_exited:
            return True
        # A new child is under ptrace from its fork, which is a moment before it has probes.
        with contextlib.suppress(OSError):
            is_held = read_status(process.folder)["TracerPid"] != "0"
            return is_held and self._options.follow and self._kernel.is_recording
        return False

    def _attach(self, heap: Attachment) -> None:
        process = heap.process
        deadline = time.monotonic() + _SETTLING_SECONDS
        while True:
            is_young = process.age < _YOUNG_SECONDS
            try:
                self._attacher.attach(heap)
                if not heap.go or heap.go.read(0) or heap.allocators:
                    return
                if not is_young:
                    self._attacher.forget(heap)
                    raise _unreadable_go(heap)
            except NoAllocator:
                if not is_young:
                    raise
            except NotReady:
                if time.monotonic() > deadline:
                    self._attacher.notes.add(Caveat(CaveatKind.NOT_SETTLED, process.info))
                    self._attacher.attach_later(heap)
                    return
            time.sleep(_RETRY_SECONDS)

    def add_launched(self, launch: Launch) -> None:
        self._first_hold = self._supervisor.start_command(launch, HoldPolicy(self._options.follow))
        self._attacher.attach(self._attacher.new_attachment(launch.process), self._first_hold)

    def start(self) -> str:
        attached = [heap for heap in self._heaps.values() if heap.attached_root]
        if attached:
            self._guard.start(self._reader.trap_costs)
        # The scan must begin as soon as the trace ends.
        if self._options.scan:
            running_kernel_types()
        self._reader.start()
        self._reader.take_samples(self._heaps.values())
        self._kernel.set_recording(True)
        self._attacher.poll()
        # The guard is on duty during these walks, and no child waits for them.
        for heap in attached:
            self._open_account(heap)
        for heap in attached:
            with contextlib.suppress(OSError):
                self._older_children[heap.process] = heap.process.children()
            self._supervise(heap)
        return "the heap"

    def poll(self, elapsed: float) -> None:
        if self._first_hold:
            self._holds.release(self._first_hold)
            self._first_hold = None
        self._holds.poll()
        self._kernel.dispatch()
        self._attacher.poll()
        self._go_on_without_probes()
        if elapsed - self._usage_time < _USAGE_SECONDS:
            return
        usage, before = self._tables.usage(), self._allocations
        self._allocations = sum(
            usage.get(heap.mm_id, NO_USAGE)["allocations"] for heap in self._heaps.values()
        )
        self._allocation_rate = max(0, self._allocations - before) / (elapsed - self._usage_time)
        self._usage_time = elapsed
        self._tables.sweep()
        self._tables.make_room(usage)
        self._reader.take_samples(self._heaps.values())

    def needs_attention(self) -> bool:
        return bool(self._guard.measure())

    def ending_of(self, process: Process) -> Ending | None:
        return self._kernel.ending_of(process.pid)

    def has_descendants(self) -> bool:
        return any(not heap.process.has_exited for heap in self._heaps.values())

    def status(self) -> str:
        heaps = self._heaps.values()
        outstanding = sum(self._tables.level(h.mm_id).bytes + h.go_bytes for h in heaps)
        return f"{self._allocation_rate:,.0f} allocations/s  {format_size(outstanding)} outstanding"

    def stop(self) -> None:
        self._reader.stop(self._heaps.values())
        self._fallback.stop()
        self._holds.stop()
        self._kernel.dispatch()
        self._attacher.poll()
        # The probes stay for the scan, which must know of every block that is freed during it.
        self.scan()
        self._kernel.set_recording(False)
        self._kernel.count_dropped(allocations=self._tables.calls_that_returned_elsewhere())
        for heap in self._heaps.values():
            self._attacher.detach(heap)

    def scan(self) -> None:
        """Looks for the lost blocks of each running process, for the captures that follow."""
        for heap in self._heaps.values():
            if not heap.is_detached:
                with contextlib.suppress(Interrupted), self.progress:
                    self._reader.close_account(
                        heap, functools.partial(self._show_reading, heap.process)
                    )
                usage, first = self._reader.usage(heap), self._reader.first_account(heap)
                self._scans[heap.mm_id] = self._scanner.scan_running(heap, usage, first)

    def capture(self, run: Run) -> HeapCapture:
        self._kernel.dispatch()
        options, holds = self._options, self._holds
        heaps = [*self._attacher.before_exec.heaps, *self._heaps.values()]
        faults = self._fallback.holders()
        results = [holds.final.get(heap.mm_id) or self._result(heap, faults) for heap in heaps]
        is_unreadable = all(h.go and h.go.problem and not h.allocators for h in heaps)
        if self._reader.has_stopped and heaps and is_unreadable:
            raise _unreadable_go(heaps[0])
        gaps = tuple(self._gaps(heaps, results))
        results += [result for _, result in holds.ended]
        followed = {
            heap.process.pid: replace(heap.process.info, ending=self.ending_of(heap.process))
            for heap in heaps
            if heap.is_followed
        } | {info.pid: info for info, _ in holds.ended}
        run = replace(
            run,
            processes=(*run.processes, *followed.values()),
            dropped=self._kernel.dropped() + self._fallback.dropped(),
            notes=tuple(dict.fromkeys(self._notes(run))),
            gaps=(*run.gaps, *gaps, *holds.gaps()),
        )
        capture = HeapCapture(
            run,
            tuple(holder for each in results for holder in each.holders),
            tuple(each.activity for each in results),
            options.older,
            options.min_size,
            options.max_size,
            overloaded=bool(self._guard.overloads),
            sample=options.sample,
            unlisted_children=holds.ended_unlisted,
            untraced=tuple(holder for each in results for holder in each.untraced),
        )
        return suppress(capture, options.suppressions)

    def close(self) -> None:
        self._guard.close()
        self._fallback.close()
        self._supervisor.close()
        self._attacher.close()
        self._kernel.close()

    def _supervise(self, heap: Attachment) -> None:
        try:
            if self._options.follow and self._holds.can_supervise(heap):
                self._supervisor.supervise(heap.process, HoldPolicy(True, _MAX_HOLD_SECONDS))
        except PermissionError:
            raise MemtraceError(
                f"-f holds each new child with ptrace, and a debugger has {heap.process}.",
                "Detach the debugger, or leave out -f.",
            ) from None
        except ProcessLookupError, FileNotFoundError:
            pass

    def _open_account(self, heap: Attachment) -> None:
        def checkpoint() -> None:
            self._kernel.dispatch()
            self._show_reading(heap.process)

        with contextlib.suppress(Interrupted), self.progress:
            self._reader.open_account(heap, checkpoint)

    def _show_reading(self, process: Process) -> None:
        if self.progress.is_due():
            self.progress.show(f"Reading the heap of {process}")

    def _go_on_without_probes(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._guard.ready_fd)
        if self._guard.overloads and not self._has_announced_overload and self.progress.display:
            self._has_announced_overload = True
            self.progress.display.say(
                f"The probes slowed {self._guard.overloads[0].process} down too much, and are off. "
                "The trace goes on with page faults and a census."
            )
        self._fallback.poll(heap.process for heap in self._heaps.values() if heap.is_cut_off)

    def _result(self, heap: Attachment, faults: Sequence[Holder]) -> HeapResult:
        own = (
            []
            if heap.history.before_exec
            else [each for each in faults if each.pid == heap.process.pid and not each.before_exec]
        )
        return result_of(self._reader.read(heap, self._scans.get(heap.mm_id)), self._options, own)

    def _gaps(self, heaps: Sequence[Attachment], results: Sequence[HeapResult]) -> Iterator[Caveat]:
        for heap in self._heaps.values():
            if heap.is_blind:
                yield Caveat(CaveatKind.NOT_TRACED_TO_END, heap.process.info)
        # A process that only waits for its children says nothing about them.
        traced = {heap.process.pid for heap in heaps}
        for process, children in self._older_children.items():
            if untraced := len(set(children) - traced):
                yield Caveat(CaveatKind.OLDER_CHILDREN, process.info, figures=(untraced,))
        for heap in heaps:
            if self._options.follow and heap.has_leak_sanitizer and heap.children:
                yield Caveat(CaveatKind.CHILDREN_NOT_FOLLOWED, heap.process.info)
        is_idle = not any(each.activity.allocations for each in results) and not any(
            heap.go for heap in heaps
        )
        if is_idle and self._older_children and not self._holds.has_followed:
            yield Caveat(CaveatKind.NO_ALLOCATION)

    def _notes(self, run: Run) -> Iterator[Caveat]:
        for each in self._guard.overloads:
            figures = (min(1, each.share), each.allocations_per_second)
            yield Caveat(CaveatKind.STOPPED_EARLY, each.process.info, figures=figures)
        yield from (*run.notes, *self._attacher.notes, *self._attacher.before_exec.notes())
        yield from (*self._stacks.modules.notes(), *self._fallback.notes())
        if self._holds.ended_unlisted:
            yield Caveat(CaveatKind.CHILDREN_NOT_LISTED, figures=(self._holds.ended_unlisted,))


def _unreadable_go(heap: Attachment) -> MemtraceError:
    assert heap.go
    assert heap.go.problem
    reason = describe_caveat(heap.go.problem)
    return MemtraceError(
        f"The Go heap of {heap.process} cannot be read, because {reason}.",
        "`sudo memtrace rss --stacks` shows which code touches new memory, in any program.",
    )

"""Traces the heaps of some processes, from attaching the probes to the capture."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracer.allocators.search import AllocatorChoice
from tracer.capture.heap import HeapActivity, HeapCapture, Holder
from tracer.capture.run import ProcessInfo, Run
from tracer.capture.sampling import DISTANCES, chance, sample_distances
from tracer.capture.suppressions import Rule, suppress
from tracer.errors import MemtraceError
from tracer.heap.attachment import Attachment
from tracer.heap.holders import Ledger
from tracer.heap.overhead import GUARD_SECONDS, OverheadGuard, cost_seconds
from tracer.heap.scanning import finished_stack, freed_around_gate, scan_heap
from tracer.heap.tables import HEAP_FILES, NO_BLOCKS, NO_USAGE, HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.calibration import TrapCosts, trap_costs
from tracer.kernel.tracing import Kernel
from tracer.scan.scanner import Reachability, Scanner
from tracer.session.investigation import Investigation
from tracer.stacks.collector import StackCollector
from tracer.target.escort import Escort, load_libraries
from tracer.target.launch import Launch
from tracer.target.loader import require_64_bit
from tracer.target.process import Process, Stat
from tracer.target.ptrace import Tracee
from tracer.units import counted, format_size

_USAGE_SECONDS = 0.2
_MAX_ENDED_CHILDREN = 1000


@dataclass(frozen=True)
class HeapOptions:
    allocator: AllocatorChoice = field(default_factory=AllocatorChoice)
    older: float = 0.5
    min_size: int | None = None
    max_size: int | None = None
    list_blocks: bool = False
    # A share of one CPU.
    max_overhead: float = 0.5
    follow: bool = False
    scan: bool = True
    pause: bool = False
    suppressions: Sequence[Rule] = ()
    # The mean bytes between samples, or 0 to record every block.
    sample: int = 0
    fast: bool = False


class HeapInvestigation(Investigation):
    def __init__(self, options: HeapOptions) -> None:
        super().__init__()
        self._options = options
        self._kernel = kernel = Kernel(HEAP_FILES)
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._attachment = Attachment(kernel, self._stacks, self._tables, options.allocator)
        self._heaps = self._attachment.heaps
        self._escort = Escort(self, follow_forks=options.follow)
        self._launch: Launch | None = None
        # The followed children that have exited, if they left anything, and how many did not.
        self._ended: list[tuple[ProcessInfo, list[Holder], HeapActivity]] = []
        self._ended_unlisted = 0
        self._started_at = self._stopped_at = 0
        self._usage_time = self._allocation_rate = 0.0
        self._is_overloaded = False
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
        self._started_at = time.monotonic_ns()
        self._take_samples()
        self._kernel.control.recording = True
        self._attachment.poll()
        return "the heap"

    def poll(self, elapsed: float) -> None:
        self._escort.poll()
        self._kernel.dispatch()
        self._attachment.poll()
        if elapsed - self._usage_time < _USAGE_SECONDS:
            return
        before = self._total("allocations")
        self._read_usage()
        self._allocation_rate = max(0, self._total("allocations") - before) / (
            elapsed - self._usage_time
        )
        self._usage_time = elapsed
        self._tables.make_room(self._total("blocks"))
        self._take_samples()
        for heap in self._heaps.values():
            if heap.guard and (share := heap.guard.share_if_tripped(elapsed, self._cost(heap))):
                self.is_finished = self._is_overloaded = True
                self._attachment.notes.append(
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
        self._stopped_at = time.monotonic_ns()
        self._escort.release()
        # The probes stay for the scan, which must know of every block that is freed during it.
        for heap in self._heaps.values():
            self._scan(heap, Scanner.scan_paused if self._options.pause else Scanner.scan_gently)
        self._kernel.control.recording = False
        for heap in self._heaps.values():
            self._attachment.detach(heap)

    def capture(self, run: Run) -> HeapCapture:
        options, heaps = self._options, self._heaps.values()
        followed = [ProcessInfo(h.process.pid, h.process.name) for h in heaps if h.is_followed]
        results = [heap.final or self._report_on(heap) for heap in heaps]
        if (
            self._stopped_at
            and heaps
            and all(h.go and h.go.problem and not h.allocators for h in heaps)
        ):
            raise _unreadable_go(next(iter(heaps)))
        results += [(holders, activity) for _, holders, activity in self._ended]
        notes = [*run.notes, *self._attachment.notes, *self._stacks.modules.notes()]
        if self._ended_unlisted:
            children = counted(self._ended_unlisted, "child", "children")
            notes.append(f"{children} exited with nothing lost, and are not listed.")
        run = replace(
            run,
            processes=(*run.processes, *followed, *(info for info, _, _ in self._ended)),
            dropped=self._kernel.dropped(),
            notes=tuple(dict.fromkeys(notes)),
        )
        holders = tuple(holder for each, _ in results for holder in each)
        activity = tuple(each for _, each in results)
        limits = (options.older, options.min_size, options.max_size)
        capture = HeapCapture(
            run, holders, activity, *limits, overloaded=self._is_overloaded, sample=options.sample
        )
        return suppress(capture, options.suppressions)

    def close(self) -> None:
        self._escort.release()
        self._attachment.close()
        self._kernel.close()

    # The escort's listener

    def on_fork(self, process: Process) -> None:
        parent = self._heaps.get(Stat.read(process.folder).parent)
        # The child of a vfork borrows its parent's memory until it execs.
        if (
            self._options.follow
            and parent
            and self._kernel.describe(process.folder).image != parent.image
        ):
            self._follow(TracedHeap(process, is_followed=True), parent)

    def on_exec(self, process: Process, tracee: Tracee) -> None:
        load_libraries(process, tracee)
        self._follow(
            self._heaps.get(process.pid) or TracedHeap(process, is_followed=True), held=tracee
        )

    def on_exit(self, process: Process, threads: Sequence[Tracee]) -> None:
        heap = self._heaps.get(process.pid)
        if not heap or heap.final:
            return
        self._scan(
            heap, lambda s: s.scan_held(threads, finished_stack(self._stacks, process, threads))
        )
        heap.final = holders, activity = self._report_on(heap, has_exited=True)
        self._attachment.detach(heap)
        if heap.is_followed:
            self._tables.forget_image(self._heaps.pop(process.pid).image)
            has_findings = any(
                holder.lost_count != 0 for holder in holders if holder.source == "heap"
            )
            if has_findings and len(self._ended) < _MAX_ENDED_CHILDREN:
                self._ended.append(
                    (
                        ProcessInfo(process.pid, heap.process.name, ending="exited"),
                        holders,
                        activity,
                    )
                )
            elif has_findings:
                self._kernel.control.dropped_stacks += len(holders)
            else:
                self._ended_unlisted += 1

    def _follow(
        self, heap: TracedHeap, parent: TracedHeap | None = None, held: Tracee | None = None
    ) -> None:
        if parent and parent.guard:
            heap.guard = OverheadGuard(self._options.max_overhead)
        try:
            self._attachment.attach(heap, parent, held)
            if heap.gate:
                heap.gate.poll()
        except MemtraceError as error:
            self._attachment.notes.append(f"Not traced: {error.cause}")

    # Reading the kernel's tables

    @functools.cached_property
    def _trap_costs(self) -> TrapCosts:
        return trap_costs(self._kernel.programs)

    def _cost(self, heap: TracedHeap) -> float:
        return cost_seconds(heap.usage, self._trap_costs)

    def _total(self, counter: str) -> int:
        return sum(heap.usage[counter] for heap in self._heaps.values())

    def _elapsed(self, now: int = 0) -> float:
        return ((now or time.monotonic_ns()) - self._started_at) / 1e9

    def _read_usage(self) -> None:
        usage = self._tables.usage()
        for heap in self._heaps.values():
            heap.usage = usage.get(heap.image, NO_USAGE)

    def _take_samples(self) -> None:
        elapsed = self._elapsed()
        for heap in self._heaps.values():
            # A launched program has yet to start its runtime, the first time.
            if heap.go and (heap.guard or self._kernel.control.recording):
                heap.go.poll(elapsed)
        due = [
            h
            for h in self._heaps.values()
            if h.samples.is_due(elapsed) and not h.process.has_exited
        ]
        if due:
            origins = self._tables.origins()
            for heap in due:
                heap.samples.add(elapsed, heap.sample(*origins))

    def _scan(self, heap: TracedHeap, method: Callable[[Scanner], Reachability]) -> None:
        if heap.final:
            return
        if not self._options.scan:
            heap.not_scanned = "of --no-scan"
            return
        self._read_usage()
        if heap.usage["blocks"]:
            scan_heap(self._kernel, self._tables, self._attachment.probes.functions, heap, method)

    def _report_on(
        self, heap: TracedHeap, *, has_exited: bool = False
    ) -> tuple[list[Holder], HeapActivity]:
        now, options = self._stopped_at or time.monotonic_ns(), self._options
        self._read_usage()
        if heap.go:
            heap.go.read(self._elapsed(now))
        go = heap.go if heap.go and not heap.go.problem else None
        blocks = heap.blocks
        if blocks is None:
            blocks = self._tables.blocks(heap.image) if heap.usage["blocks"] else NO_BLOCKS
        origins = self._tables.origins()
        self._kernel.dispatch()
        ledger = Ledger(
            heap, origins, self._stacks, self._attachment.probes.functions, self._elapsed(now)
        )
        shows_all = has_exited or heap.process.has_exited or not options.older
        newest = 2**63 if shows_all else max(0, now - int(options.older * 1e9))
        is_held = (
            ~freed_around_gate(self._kernel, heap, blocks)
            if options.fast
            else np.ones(len(blocks), bool)
        )
        shown, young = is_held & (blocks.time <= newest), is_held & (blocks.time > newest)
        holders = ledger.heap_holders(
            blocks, shown, now, listed=options.list_blocks, rate=options.sample
        )
        young_scale = (
            1 / chance(blocks.size[young], options.sample)
            if options.sample
            else np.ones(young.sum())
        )
        activity = HeapActivity(
            heap.process.pid,
            ", ".join(
                map(str, filter(None, [go, *(each for each in heap.allocators if each.name)]))
            ),
            heap.usage["allocations"] if heap.allocators else None,
            heap.usage["frees"] if heap.allocators else None,
            self._cost(heap),
            young_bytes=round((blocks.size[young] * young_scale).sum()),
            young_count=round(young_scale.sum()),
            scan=heap.reachability.scan if heap.reachability else None,
            not_scanned=heap.not_scanned,
            peak=ledger.peak(self._tables.level(heap.image), self._started_at),
            history=heap.moments(ledger.last_sample),
            go_problem=heap.go.problem if heap.go else None,
        )
        return [*(go.holders() if go else ()), *holders, *ledger.mapping_holders(newest)], activity


def _unreadable_go(heap: TracedHeap) -> MemtraceError:
    assert heap.go
    return MemtraceError(
        f"The Go heap of {heap.process} cannot be read, because {heap.go.problem}.",
        "`sudo memtrace rss --stacks` shows which code touches new memory, in any program.",
    )

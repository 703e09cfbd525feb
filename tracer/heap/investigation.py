"""Traces the heaps of some processes, from attaching the probes to the capture."""

import functools
import time
from dataclasses import dataclass, field, replace

from tracer.abi import const, struct
from tracer.capture.heap import HeapActivity, HeapCapture, Holder
from tracer.capture.run import Run
from tracer.errors import MemtraceError
from tracer.heap.allocators import Allocator, AllocatorChoice, find_allocators
from tracer.heap.holders import OriginNames, holders_of
from tracer.heap.overhead import GUARD_SECONDS, OverheadGuard, cost_seconds
from tracer.heap.probes import FunctionNumbers, attach_allocators
from tracer.heap.tables import NO_USAGE, HeapTables, Usage
from tracer.kernel.calibration import TrapCosts, trap_costs
from tracer.kernel.tracing import Kernel
from tracer.kernel.uprobes import detach_uprobes
from tracer.session.investigation import Investigation
from tracer.stacks.collector import StackCollector
from tracer.target.launch import Launch
from tracer.target.loader import loaded_objects, require_64_bit
from tracer.target.process import Process
from tracer.units import format_size

_USAGE_SECONDS = 0.2


@dataclass(frozen=True)
class HeapOptions:
    allocator: AllocatorChoice = field(default_factory=AllocatorChoice)
    older: float = 0.5
    min_size: int | None = None
    max_size: int | None = None
    list_blocks: bool = False
    # A share of one CPU.
    max_overhead: float = 0.5


@dataclass
class _Heap:
    """One traced process."""

    process: Process
    guard: OverheadGuard | None
    image: int = 0
    allocators: list[Allocator] = field(default_factory=list)
    links: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=NO_USAGE.copy)


class HeapInvestigation(Investigation):
    holds_launched_command = True

    def __init__(self, options: HeapOptions) -> None:
        super().__init__()
        self._options = options
        self._kernel = kernel = Kernel(["heap.c"])
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._functions = FunctionNumbers()
        self._heaps: dict[int, _Heap] = {}
        self._notes: list[str] = []
        self._stopped_at = 0
        self._usage_time = self._allocation_rate = 0.0
        self.ready_fds = [kernel.ready_fd]
        kernel.control.min_size = options.min_size or 0
        kernel.control.max_size = -1 if options.max_size is None else options.max_size
        kernel.on(const.EVENT_EXEC, self._on_exec)
        kernel.on(const.EVENT_THREAD_EXIT, self._on_anchor_exit)
        kernel.programs.attach_tracepoint("sched_process_exec", "on_exec")
        kernel.programs.attach_tracepoint("sched_process_exit", "on_exit")

    def add(self, process: Process) -> None:
        self._attach(_Heap(process, OverheadGuard(self._options.max_overhead)))

    def add_launched(self, launch: Launch) -> None:
        require_64_bit(launch.process)
        launch.load_libraries()
        self._attach(self._heaps.get(launch.process.pid) or _Heap(launch.process, None))

    def start(self) -> str:
        self._kernel.control.recording = True
        return "the heap"

    def poll(self, elapsed: float) -> None:
        self._kernel.dispatch()
        if elapsed - self._usage_time < _USAGE_SECONDS:
            return
        before = self._total("allocations")
        self._read_usage()
        self._allocation_rate = max(0, self._total("allocations") - before) / (
            elapsed - self._usage_time
        )
        self._usage_time = elapsed
        for heap in self._heaps.values():
            if heap.guard and (share := heap.guard.share_if_tripped(elapsed, self._cost(heap))):
                self.is_finished = True
                self._notes.append(
                    f"Tracing stopped early: the probes took {share:.0%} of a CPU from "
                    f"{heap.process} for {GUARD_SECONDS} s, at {self._allocation_rate:,.0f} "
                    "allocations a second."
                )

    def status(self) -> str:
        outstanding = format_size(self._total("bytes"))
        return f"{self._allocation_rate:,.0f} allocations/s  {outstanding} outstanding"

    def stop(self) -> None:
        self._kernel.control.recording = False
        self._stopped_at = time.monotonic_ns()
        self._detach()

    def capture(self, run: Run) -> HeapCapture:
        now = self._stopped_at or time.monotonic_ns()
        blocks = self._tables.blocks()
        names = OriginNames(*self._tables.origins(), self._stacks, self._functions.names)
        self._read_usage()
        self._kernel.dispatch()

        options = self._options
        holders: list[Holder] = []
        activity = []
        for pid, heap in self._heaps.items():
            held = blocks.where(blocks.image == heap.image)
            older = 0 if heap.process.has_exited else options.older
            is_young = (held.time > max(0, now - int(older * 1e9))) & bool(older)
            holders += holders_of(
                pid, held.where(~is_young), names, now, listed=options.list_blocks
            )
            activity.append(
                HeapActivity(
                    pid,
                    ", ".join(map(str, heap.allocators)),
                    heap.usage["allocations"],
                    heap.usage["frees"],
                    self._cost(heap),
                    young_bytes=int(held.size[is_young].sum()),
                    young_count=int(is_young.sum()),
                )
            )
        notes = (*run.notes, *self._notes, *self._stacks.modules.notes())
        return HeapCapture(
            replace(run, dropped=self._kernel.dropped(), notes=notes),
            tuple(holders),
            tuple(activity),
            options.older,
            options.min_size,
            options.max_size,
            overloaded=self.is_finished,
        )

    def close(self) -> None:
        self._detach()
        self._kernel.close()

    @functools.cached_property
    def _trap_costs(self) -> TrapCosts:
        return trap_costs(self._kernel.programs)

    def _cost(self, heap: _Heap) -> float:
        return cost_seconds(heap.usage, self._trap_costs)

    def _total(self, counter: str) -> int:
        return sum(heap.usage[counter] for heap in self._heaps.values())

    def _read_usage(self) -> None:
        usage = self._tables.usage()
        for heap in self._heaps.values():
            heap.usage = usage.get(heap.image, NO_USAGE)

    def _attach(self, heap: _Heap) -> None:
        """Also after an exec, or to bind the probes to another thread."""
        process = heap.process
        require_64_bit(process)
        process.name = process.read_name()
        allocators = find_allocators(str(process), loaded_objects(process), self._options.allocator)
        self._stacks.modules.load_process(process)
        # A call that both sets of probes see is still recorded once.
        replaced = heap.links
        heap.links = attach_allocators(self._kernel.programs, process, allocators, self._functions)
        heap.allocators = allocators
        self._heaps[process.pid] = heap
        detach_uprobes(replaced)
        self._enter_image(heap, self._kernel.add_process(process).image)

    def _enter_image(self, heap: _Heap, image: int) -> bool:
        """Images are numbered in order, so news of an older one is stale."""
        if image <= heap.image:
            return False
        if heap.image:
            self._tables.forget_image(heap.image)
        heap.image = image
        return True

    def _on_exec(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        heap = self._heaps.get(event.event.pid)
        if heap and self._enter_image(heap, event.image):
            self._notes.append(f"{heap.process} called exec, which freed all that it held before.")
            self._attach_again(heap)

    def _on_anchor_exit(self, record: bytes) -> None:
        if heap := self._heaps.get(struct.event.from_buffer_copy(record).pid):
            self._attach_again(heap)

    def _attach_again(self, heap: _Heap) -> None:
        try:
            if self._kernel.control.recording:
                self._attach(heap)
        except MemtraceError as error:
            self._notes.append(f"No longer traced: {error.cause}")
        except (ProcessLookupError, FileNotFoundError):
            pass

    def _detach(self) -> None:
        links = [link for heap in self._heaps.values() for link in heap.links]
        for heap in self._heaps.values():
            heap.links = []
        detach_uprobes(links)

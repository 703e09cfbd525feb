"""Keeps probes on each traced process, through its execs, its forks and its threads' exits."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from tracer.abi import const, struct
from tracer.allocators.search import Allocator, AllocatorChoice, NoAllocator, find_allocators
from tracer.binary.go_code import is_go
from tracer.errors import MemtraceError
from tracer.fast.gate import Gate
from tracer.golang.heap import GoHeap
from tracer.heap.probes import Probes
from tracer.heap.tables import HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.kernel.uprobes import detach_uprobes
from tracer.session.notes import Notes
from tracer.stacks.collector import StackCollector
from tracer.target.loader import loaded_objects, require_64_bit
from tracer.target.process import Process, Stat
from tracer.target.ptrace import Tracee
from tracer.units import format_size

# A child that has not exec'd by then is rid of the breakpoints that it inherited.
_SWEEP_SECONDS = 0.3
# After an exec that was not held, the loader needs a moment to map the allocator.
_RETRY_SECONDS, _RETRIES = 0.1, 20


class Attachment:
    def __init__(
        self, kernel: Kernel, stacks: StackCollector, tables: HeapTables, choice: AllocatorChoice
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._choice = choice
        self.probes = Probes(kernel.programs)
        self.heaps: dict[int, TracedHeap] = {}
        self.notes = Notes()
        # By pid: when to attach again, and how many tries are left.
        self._retries: dict[int, tuple[float, int]] = {}
        # By the child's pid: when to look at it, and its parent.
        self._forks: dict[int, tuple[float, int]] = {}
        # Closing a probe takes tens of milliseconds, during which no held process may wait.
        self._closer = ThreadPoolExecutor(8)
        kernel.on(const.EVENT_EXEC, self._on_exec)
        kernel.on(const.EVENT_THREAD_EXIT, self._on_anchor_exit)
        kernel.on(const.EVENT_FORK, self._on_fork)
        kernel.on(const.EVENT_RANGE, self._on_range)
        for event in ("fork", "exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def attach(
        self, heap: TracedHeap, parent: TracedHeap | None = None, held: Tracee | None = None
    ) -> None:
        """Also after an exec, or to bind the probes to another thread."""
        process = heap.process
        if heap.image:
            self._enter_image(heap, self._kernel.describe(process.live_folder()).image)
        if parent:
            allocators, plan = parent.allocators, parent.plan
        else:
            require_64_bit(process)
            process.name = process.read_name()
            objects = loaded_objects(process)
            allocators = self._find_allocators(heap, objects)
            plan = self.probes.plan(process, objects, allocators)
            if allocators:
                self._stacks.modules.load_process(process)
        if self._kernel.control.has_gate and allocators:
            if not heap.gate or not heap.gate.is_mapped():
                self._close_gate(heap)
                heap.gate = Gate(process, allocators, self._kernel.control.sample_rate, held)
            heap.is_gated = True
            plan = self.probes.gate_plan(heap.gate, allocators[0].name)
        heap.plan, heap.probe_set = plan, heap.probe_set % 63 + 1
        links = self.probes.attach(process, plan, heap.probe_set)
        self._retries.pop(process.pid, None)
        self._closer.submit(detach_uprobes, heap.links)
        heap.links, heap.allocators, self.heaps[process.pid] = links, allocators, heap
        heap.is_blind, heap.outlasts_anchor = False, self.probes.outlast_thread(process)
        self._enter_image(heap, self._kernel.add_process(process, probe_set=heap.probe_set).image)

    def detach(self, heap: TracedHeap) -> None:
        self._close_gate(heap)
        if heap.links:
            self._closer.submit(detach_uprobes, heap.links)
        heap.links = []

    def forget(self, heap: TracedHeap) -> None:
        self.detach(heap)
        self._tables.forget_image(self.heaps.pop(heap.process.pid).image)

    def poll(self) -> None:
        for gate in filter(None, (heap.gate for heap in self.heaps.values())):
            gate.poll()
        now = time.monotonic()
        for pid, (due, tries) in list(self._retries.items()):
            if due <= now:
                del self._retries[pid]
                if heap := self.heaps.get(pid):
                    self._attach_again(heap, tries - 1)
        due_forks = {child: parent for child, (due, parent) in self._forks.items() if due <= now}
        for child in due_forks:
            del self._forks[child]
        for parent in {parent for child, parent in due_forks.items() if self._pays(child)}:
            with contextlib.suppress(OSError, MemtraceError, KeyError):
                heap = self.heaps[parent]
                if not heap.gate:
                    self._closer.submit(detach_uprobes, self.probes.sweep(heap.process, heap.plan))

    def close(self) -> None:
        for heap in self.heaps.values():
            self.detach(heap)
        self._closer.shutdown()

    def _close_gate(self, heap: TracedHeap) -> None:
        if heap.gate:
            self._kernel.control.dropped_allocations += heap.gate.overflows
            heap.gate.close()
            heap.gate = None

    def _find_allocators(self, heap: TracedHeap, objects) -> list[Allocator]:
        """A Go program may have a C heap as well. Its own code is never probed."""
        program = next((each for each in objects if is_go(each.elf)), None)
        heap.go = GoHeap(heap.process, program) if program else None
        try:
            return find_allocators(str(heap.process), objects, self._choice)
        except NoAllocator:
            if heap.go:
                return []
            raise

    def _pays(self, child: int) -> bool:
        with contextlib.suppress(OSError):
            stat = Stat.read(Process(child).folder)
            return child not in self.heaps and not (stat.has_execed or stat.is_dead)
        return False

    def _enter_image(self, heap: TracedHeap, image: int) -> bool:
        """Images are numbered in order, so news of an older one is stale."""
        if image <= heap.image:
            return False
        if heap.image:
            if not heap.is_followed:
                held = format_size(self._tables.level(heap.image).bytes)
                self.notes.add(f"{heap.process} called exec, which freed the {held} that it held.")
            self._tables.forget_image(heap.image)
        heap.enter_image(image)
        return True

    def _attach_again(self, heap: TracedHeap, tries: int = 0) -> None:
        try:
            if self._kernel.control.recording and not heap.final:
                self.attach(heap)
        except MemtraceError as error:
            if tries > 0:
                self._retries[heap.process.pid] = time.monotonic() + _RETRY_SECONDS, tries
            else:
                heap.is_blind = True
                self.notes.add(f"No longer traced: {error.cause}")
        except (ProcessLookupError, FileNotFoundError):
            pass

    def _on_exec(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and self._enter_image(heap, event.image):
            self._retries[event.event.pid] = time.monotonic() + _RETRY_SECONDS, _RETRIES

    def _on_anchor_exit(self, record: bytes) -> None:
        if heap := self.heaps.get(struct.event.from_buffer_copy(record).pid):
            had_gap, links = not heap.outlasts_anchor, heap.links
            self._attach_again(heap)
            if had_gap and heap.links is not links:
                heap.complete_since = time.monotonic_ns()
                self.notes.add(
                    f"The probes of {heap.process} were bound to a thread that exited. Its calls "
                    "went unseen for a moment, until they were bound to another."
                )

    def _on_fork(self, record: bytes) -> None:
        event = struct.event.from_buffer_copy(record)
        self._forks[event.tid] = time.monotonic() + _SWEEP_SECONDS, event.pid
        if heap := self.heaps.get(event.pid):
            heap.children += 1

    def _on_range(self, record: bytes) -> None:
        event = struct.range_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and heap.image == event.image:
            heap.ranges.apply(event)

"""Keeps probes on each traced process, through its execs, its forks and its threads' exits."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tracer.abi import const, struct
from tracer.allocators.search import Allocator, NoAllocator, find_allocators
from tracer.binary.go_code import is_go
from tracer.errors import MemtraceError
from tracer.fast.gate import Gate
from tracer.golang.heap import GoHeap
from tracer.heap.before_exec import BeforeExec
from tracer.heap.options import HeapOptions
from tracer.heap.probes import Plan, Probes
from tracer.heap.tables import HeapTables
from tracer.heap.traced import TracedHeap
from tracer.heap.untraced_children import UntracedChildren
from tracer.kernel.tracing import Kernel
from tracer.kernel.uprobes import detach_uprobes
from tracer.session.notes import Notes
from tracer.stacks.collector import StackCollector
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Hold
from tracer.target.address_space import AddressSpace, NotReady
from tracer.target.loader import LoadedObject, loaded_objects, require_64_bit
from tracer.target.process import Process

# A loader that is still at work after this long is stuck, and what it has loaded is traced.
_LOADING_SECONDS = 2
_RETRY_SECONDS = 0.05
_LEAK_SANITIZER = "__lsan_do_leak_check"


class Attachment:
    def __init__(
        self,
        kernel: Kernel,
        stacks: StackCollector,
        tables: HeapTables,
        supervisor: Supervisor,
        options: HeapOptions,
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._supervisor = supervisor
        self._options = options
        self.probes = Probes(kernel.programs)
        self.heaps: dict[int, TracedHeap] = {}
        self.notes = Notes()
        self.before_exec = BeforeExec(tables, self.notes)
        # By pid: when to attach again.
        self._retries: dict[int, float] = {}
        self._children = UntracedChildren(kernel, self.heaps)
        # Closing a probe takes tens of milliseconds, during which no held process may wait.
        self._closer = ThreadPoolExecutor(8)
        # The guard takes probes off from a thread of its own.
        self._links_lock = threading.Lock()
        kernel.on(const.EVENT_EXEC, self._on_exec)
        kernel.on(const.EVENT_THREAD_EXIT, self._on_anchor_exit)
        kernel.on(const.EVENT_FORK, self._on_fork)
        kernel.on(const.EVENT_RANGE, self._on_range)
        for event in ("fork", "exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def attach(self, heap: TracedHeap, hold: Hold | None = None) -> None:
        """Also after an exec, or to bind the probes to another thread. Raises NotReady."""
        process = heap.process
        try:
            space = AddressSpace(process.live_folder())
            require_64_bit(process)
            self._register(heap)
            is_patient = not hold and time.monotonic_ns() < heap.entered_at + _LOADING_SECONDS * 1e9
            objects = loaded_objects(process, must_be_settled=is_patient)
            if not space.is_current or not objects:
                raise NotReady(process)
        except (ProcessLookupError, FileNotFoundError):
            # The thread that execs takes the main thread's place, which has none for a moment.
            if process.has_exited:
                raise
            raise NotReady(process) from None
        try:
            self._attach_to(heap, space, objects, hold)
        except (OSError, MemtraceError):
            if space.is_current or process.has_exited:
                raise
            raise NotReady(process) from None
        self._retries.pop(process.pid, None)
        if not space.is_current:
            self.attach_later(heap)

    def attach_child(self, heap: TracedHeap, parent: TracedHeap) -> None:
        """For one that has not exec'd."""
        heap.program = parent.program
        self._activate(heap, parent.allocators, parent.plan)

    def attach_later(self, heap: TracedHeap) -> None:
        heap.is_blind, self.heaps[heap.process.pid] = True, heap
        self._retries.setdefault(heap.process.pid, time.monotonic() + _RETRY_SECONDS)

    def detach(self, heap: TracedHeap) -> None:
        self._close_gate(heap)
        self._replace_links(heap, [])

    def cut_off(self, root: Process) -> None:
        """For any thread. The tables stay as they are, from before the first probe goes."""
        family = [heap for heap in list(self.heaps.values()) if heap.attached_root is root]
        processes = self._kernel.maps["processes"]
        for heap in family:
            heap.is_cut_off, key = True, ctypes.c_uint32(heap.global_pid)
            if entry := processes.get(key, struct.process):
                entry.probe_set = 0
                processes.set(key, entry)
        for heap in family:
            self._replace_links(heap, [])

    def forget(self, heap: TracedHeap) -> None:
        self.detach(heap)
        self._tables.forget_image(self.heaps.pop(heap.process.pid).image)

    def poll(self) -> None:
        for heap in self.heaps.values():
            if heap.gate:
                heap.gate.poll()
                heap.ungated |= heap.gate.slots.unwritable
                for name in sorted(heap.gate.slots.bypassing):
                    self.notes.add(
                        f"{name} keeps a pointer to an allocation function. --fast does not see "
                        "the calls through it; --sample does."
                    )
        now = time.monotonic()
        for pid, due in list(self._retries.items()):
            if due <= now:
                del self._retries[pid]
                if retried := self.heaps.get(pid):
                    self._attach_again(retried)
        for parent in self._children.parents_to_sweep():
            with contextlib.suppress(OSError, MemtraceError, KeyError):
                heap = self.heaps[parent]
                if not heap.gate and not heap.is_cut_off:
                    self._closer.submit(detach_uprobes, self.probes.sweep(heap.process, heap.plan))

    def close(self) -> None:
        for heap in self.heaps.values():
            self.detach(heap)
        self._closer.shutdown()

    def _attach_to(
        self, heap: TracedHeap, space: AddressSpace, objects: list[LoadedObject], hold: Hold | None
    ) -> None:
        process = heap.process
        process.name, heap.program = process.read_name(), objects[0].mapping.path
        heap.has_leak_sanitizer = any(
            table.find(_LEAK_SANITIZER)
            for each in objects
            for table in (each.elf.exports, *[each.elf.symbols] * (each is objects[0]))
        )
        allocators = self._find_allocators(heap, space, objects)
        if self._options.fast and allocators:
            if not heap.gate or not heap.gate.is_mapped:
                self._close_gate(heap)
                heap.gate = Gate(
                    process,
                    space,
                    objects,
                    allocators,
                    rate=self._options.sample,
                    programs=self._kernel.programs,
                    supervisor=self._supervisor,
                    hold=hold,
                )
            heap.is_gated = True
            heap.ungated |= heap.gate.left_out
            plan = self.probes.gate_plan(heap.gate, allocators[0].name)
        else:
            plan = self.probes.plan(process, objects, allocators)
        self._activate(heap, allocators, plan)
        if allocators:
            self._stacks.modules.load_process(process)

    def _activate(self, heap: TracedHeap, allocators: list[Allocator], plan: Plan) -> None:
        outlasts_anchor = self.probes.outlast_thread(heap.process)
        # Probes are bound to files, so those from before an exec may serve again.
        if not (plan is heap.plan and heap.links and outlasts_anchor and heap.outlasts_anchor):
            probe_set = heap.probe_set % (const.PROBE_SETS - 1) + 1
            links = self.probes.attach(heap.process, plan, probe_set)
            heap.probe_set = probe_set
            try:
                self._register(heap)
            finally:
                self._replace_links(heap, links)
        heap.allocators, heap.plan, self.heaps[heap.process.pid] = allocators, plan, heap
        heap.is_blind, heap.outlasts_anchor = False, outlasts_anchor

    def _register(self, heap: TracedHeap) -> None:
        probe_set = 0 if heap.is_cut_off else heap.probe_set
        task = self._kernel.add_process(heap.process, probe_set=probe_set)
        heap.global_pid = task.global_pid
        self._enter_image(heap, task.image, time.monotonic_ns())

    def _replace_links(self, heap: TracedHeap, links: list[int]) -> None:
        with self._links_lock:
            old, heap.links = heap.links, links
            if heap.is_cut_off:
                old, heap.links = old + links, []
        if old:
            self._closer.submit(detach_uprobes, old)

    def _close_gate(self, heap: TracedHeap) -> None:
        if heap.gate:
            self._kernel.control.dropped_allocations += heap.gate.overflows
            heap.gate.close()
            for name in sorted(heap.gate.slots.unwritable):
                self.notes.add(
                    f"The calls of {name} could not be changed back. They go on through the "
                    "gate, which then only passes them on."
                )
            heap.gate = None

    def _find_allocators(
        self, heap: TracedHeap, space: AddressSpace, objects: list[LoadedObject]
    ) -> list[Allocator]:
        """A Go program may have a C heap as well. Its own code is never probed."""
        if not heap.go and (program := next((each for each in objects if is_go(each.elf)), None)):
            heap.go = GoHeap(heap.process, space, program)
        try:
            return find_allocators(str(heap.process), objects, self._options.allocator)
        except NoAllocator:
            if heap.go:
                return []
            raise

    def _enter_image(self, heap: TracedHeap, image: int, when: int) -> bool:
        """Images are numbered in order, so news of an older one is stale."""
        if image <= heap.image:
            return False
        if heap.image and self._kernel.control.recording:
            self.before_exec.add(heap, when)
        heap.enter_image(image, when)
        return True

    def _attach_again(self, heap: TracedHeap) -> None:
        try:
            if self._kernel.control.recording and not (heap.final or heap.is_cut_off):
                self.attach(heap)
        except NotReady:
            self.attach_later(heap)
        except MemtraceError as error:
            heap.is_blind = True
            self.notes.add(f"No longer traced: {error.cause}")
        except (ProcessLookupError, FileNotFoundError):
            pass

    def _on_exec(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and self._enter_image(heap, event.image, event.time):
            self.attach_later(heap)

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
        self._children.add(event.tid, event.pid)
        if heap := self.heaps.get(event.pid):
            heap.children += 1
            if heap.attached_root and not (self._options.follow or heap.gate):
                self._children.count_traps()

    def _on_range(self, record: bytes) -> None:
        event = struct.range_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and heap.image == event.image:
            heap.ranges.apply(event)

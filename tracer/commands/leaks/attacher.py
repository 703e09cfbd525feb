"""Keeps probes on each traced process, through its execs, its forks and its threads' exits."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tracer.abi import const, struct
from tracer.binary.go_code import is_go
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.options import HeapOptions
from tracer.commands.leaks.untraced_children import UntracedChildren
from tracer.errors import MemtraceError
from tracer.kernel.uprobes import detach_uprobes
from tracer.memory.allocators.search import Allocator, NoAllocator, find_allocators
from tracer.memory.sources.gated import GateSource
from tracer.memory.sources.probes import Plan, Probes
from tracer.memory.sources.source import BlockSource, Program
from tracer.memory.sources.uprobes import UprobeSource
from tracer.process.image.image import LoadedObject
from tracer.process.proc.address_space import AddressSpace, NotReady
from tracer.process.proc.loader import loaded_objects, require_64_bit
from tracer.process.proc.process import Process
from tracer.process.ptrace.holds import Hold
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.blocks.before_exec import BeforeExec
from tracer.recording.blocks.history import HeapHistory
from tracer.recording.blocks.tables import HeapTables
from tracer.recording.channel import KernelChannel
from tracer.recording.notes import Notes
from tracer.recording.stacks.collector import StackCollector
from tracer.runtimes.go.heap import GoHeap

# A loader that is still at work after this long is stuck, and what it has loaded is traced.
_LOADING_SECONDS = 2
_RETRY_SECONDS = 0.05
_LEAK_SANITIZER = "__lsan_do_leak_check"


class Attacher:
    """The one writer of attachments: it attaches, moves and removes their probes."""

    def __init__(
        self,
        kernel: KernelChannel,
        stacks: StackCollector,
        tables: HeapTables,
        supervisor: PtraceSupervisor,
        options: HeapOptions,
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._supervisor = supervisor
        self._options = options
        self.probes = Probes(kernel.programs)
        self.heaps: dict[int, Attachment] = {}
        self.notes = Notes()
        self.before_exec: BeforeExec[Attachment] = BeforeExec(tables)
        # By pid: when to attach again.
        self._retries: dict[int, float] = {}
        self._children = UntracedChildren(kernel, self.heaps)
        # Closing a probe takes tens of milliseconds, during which no held process may wait.
        self._closer = ThreadPoolExecutor(8)
        # The guard takes probes off from a thread of its own.
        self._links_lock = threading.Lock()
        kernel.on(const.EVENT_EXEC, self._on_exec)
        kernel.on(const.EVENT_THREAD_EXIT, self._on_thread_exit)
        kernel.on(const.EVENT_FORK, self._on_fork)
        kernel.on(const.EVENT_RANGE, self._on_range)
        for event in ("fork", "exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def new_attachment(
        self, process: Process, attached_root: Process | None = None, *, is_followed: bool = False
    ) -> Attachment:
        """Returns one with no probes yet."""
        source: BlockSource = UprobeSource(self.probes)
        if self._options.fast:
            source = GateSource(
                self._kernel, self.probes, self._supervisor, self.notes, self._options.sample
            )
        return Attachment(process, source, HeapHistory(process), attached_root, is_followed)

    def attach(self, heap: Attachment, hold: Hold | None = None) -> None:
        """Attaches probes, or attaches them anew after an exec or to bind them to another thread.

        Raises NotReady.
        """
        process = heap.process
        try:
            space = AddressSpace(process.live_folder())
            require_64_bit(process)
            self._register(heap)
            is_patient = (
                not hold and time.monotonic_ns() < heap.history.entered_at + _LOADING_SECONDS * 1e9
            )
            objects = loaded_objects(process, must_be_settled=is_patient)
            if not space.is_current or not objects:
                raise NotReady(process)
        except ProcessLookupError, FileNotFoundError:
            # The thread that execs takes the main thread's place, which has none for a moment.
            if process.has_exited:
                raise
            raise NotReady(process) from None
        try:
            self._attach_to(heap, space, objects, hold)
        except OSError, MemtraceError:
            if space.is_current or process.has_exited:
                raise
            raise NotReady(process) from None
        self._retries.pop(process.pid, None)
        if not space.is_current:
            self.attach_later(heap)

    def attach_child(self, heap: Attachment, parent: Attachment) -> None:
        """Attaches the parent's probes to a child that has not called exec."""
        heap.history.program = parent.history.program
        self._activate(heap, parent.allocators, parent.plan)

    def attach_later(self, heap: Attachment) -> None:
        heap.is_blind, self.heaps[heap.process.pid] = True, heap
        self._retries.setdefault(heap.process.pid, time.monotonic() + _RETRY_SECONDS)

    def give_up(self, heap: Attachment, note: Caveat) -> None:
        """Notes that the process runs on with no probes."""
        heap.is_blind = True
        self.notes.add(note)

    def detach(self, heap: Attachment) -> None:
        heap.is_detached = True
        heap.source.close()
        self._replace_links(heap, [])

    def cut_off(self, root: Process) -> None:
        """Removes the probes from a process and its followed children.

        Any thread may call this. The tables stay as they are, from before the first probe goes.
        """
        family = [heap for heap in list(self.heaps.values()) if heap.attached_root is root]
        processes = self._kernel.maps["processes"]
        for heap in family:
            heap.is_cut_off, key = True, ctypes.c_uint32(heap.global_pid)
            if entry := processes.get(key, struct.process):
                entry.probe_set = 0
                processes.set(key, entry)
        for heap in family:
            self._replace_links(heap, [])

    def forget(self, heap: Attachment) -> None:
        self.detach(heap)
        self._tables.forget_address_space(self.heaps.pop(heap.process.pid).mm_id)

    def poll(self) -> None:
        for heap in self.heaps.values():
            heap.source.poll()
        now = time.monotonic()
        for pid, due in list(self._retries.items()):
            if due <= now:
                del self._retries[pid]
                if retried := self.heaps.get(pid):
                    self._attach_again(retried)
        for parent in self._children.parents_to_sweep():
            with contextlib.suppress(OSError, MemtraceError, KeyError):
                heap = self.heaps[parent]
                if heap.source.slows_children and not heap.is_cut_off:
                    self._closer.submit(detach_uprobes, self.probes.sweep(heap.process, heap.plan))

    def close(self) -> None:
        for heap in self.heaps.values():
            self.detach(heap)
        self._closer.shutdown()

    def _attach_to(
        self, heap: Attachment, space: AddressSpace, objects: list[LoadedObject], hold: Hold | None
    ) -> None:
        process = heap.process
        process.name, heap.history.program = process.read_name(), objects[0].mapping.path
        heap.has_leak_sanitizer = any(
            table.find(_LEAK_SANITIZER)
            for each in objects
            for table in (each.elf.exports, *[each.elf.symbols] * (each is objects[0]))
        )
        allocators = self._find_allocators(heap, space, objects)
        plan = heap.source.prepare(Program(process, space, objects, allocators), hold)
        heap.history.left_out = heap.source.own_memory
        self._activate(heap, allocators, plan)
        if allocators:
            self._stacks.modules.load_process(process)

    def _activate(self, heap: Attachment, allocators: list[Allocator], plan: Plan) -> None:
        outlasts_thread = self.probes.outlast_thread(heap.process)
        # Probes are bound to files, so those from before an exec may serve again.
        if not (plan is heap.plan and heap.links and outlasts_thread and heap.outlasts_thread):
            probe_set = heap.probe_set % (const.PROBE_SETS - 1) + 1
            links = self.probes.attach(heap.process, plan, probe_set)
            heap.probe_set = probe_set
            try:
                self._register(heap)
            finally:
                self._replace_links(heap, links)
        heap.allocators, heap.plan, self.heaps[heap.process.pid] = allocators, plan, heap
        heap.is_blind, heap.outlasts_thread = False, outlasts_thread

    def _register(self, heap: Attachment) -> None:
        probe_set = 0 if heap.is_cut_off else heap.probe_set
        task = self._kernel.add_process(heap.process, probe_set=probe_set)
        heap.global_pid = task.global_pid
        self._enter_address_space(heap, task.mm_id, time.monotonic_ns())

    def _replace_links(self, heap: Attachment, links: list[int]) -> None:
        with self._links_lock:
            old, heap.links = heap.links, links
            if heap.is_cut_off:
                old, heap.links = old + links, []
        if old:
            self._closer.submit(detach_uprobes, old)

    def _find_allocators(
        self, heap: Attachment, space: AddressSpace, objects: list[LoadedObject]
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

    def _enter_address_space(self, heap: Attachment, mm_id: int, when: int) -> bool:
        """Returns False for stale news: the kernel numbers address spaces in order."""
        if mm_id <= heap.mm_id:
            return False
        if heap.mm_id and self._kernel.has_recorded:
            heap.history.end_at_exec(when)
            self.before_exec.add(
                heap.history,
                replace(heap, links=[], children=0),
                is_attached=heap.attached_root is heap.process,
                is_followed=heap.is_followed,
                other_bytes=heap.go_bytes,
            )
        heap.history, heap.complete_since, heap.go = heap.history.successor(mm_id, when), 0, None
        return True

    def _attach_again(self, heap: Attachment) -> None:
        try:
            if self._kernel.is_recording and not (heap.is_detached or heap.is_cut_off):
                self.attach(heap)
        except NotReady:
            self.attach_later(heap)
        except MemtraceError as error:
            self.give_up(heap, Caveat(CaveatKind.NO_LONGER_TRACED, name=error.cause))
        except ProcessLookupError, FileNotFoundError:
            pass

    def _on_exec(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and self._enter_address_space(heap, event.mm_id, event.time):
            self.attach_later(heap)

    def _on_thread_exit(self, record: bytes) -> None:
        if heap := self.heaps.get(struct.event.from_buffer_copy(record).pid):
            had_gap, links = not heap.outlasts_thread, heap.links
            self._attach_again(heap)
            if had_gap and heap.links is not links:
                heap.complete_since = time.monotonic_ns()
                self.notes.add(Caveat(CaveatKind.PROBES_MOVED, heap.process.info))

    def _on_fork(self, record: bytes) -> None:
        event = struct.event.from_buffer_copy(record)
        self._children.add(event.tid, event.pid)
        if heap := self.heaps.get(event.pid):
            heap.children += 1
            if heap.attached_root and heap.source.slows_children and not self._options.follow:
                self._children.count_traps()

    def _on_range(self, record: bytes) -> None:
        event = struct.range_event.from_buffer_copy(record)
        heap = self.heaps.get(event.event.pid)
        if heap and heap.mm_id == event.mm_id:
            heap.history.ranges.apply(event)

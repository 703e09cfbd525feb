"""Traces page faults, to put growth on the code that first touched each page."""

import contextlib
import time
from collections.abc import Iterator

from tracer.abi import const, struct
from tracer.analysis.holders import page_holders
from tracer.arrays import Words, index_in
from tracer.capture.model.caveats import Caveat
from tracer.capture.model.heap import Holder
from tracer.process.proc.loader import require_64_bit
from tracer.process.proc.process import Process
from tracer.recording.blocks.before_exec import BeforeExec
from tracer.recording.blocks.history import HeapHistory, OriginNames
from tracer.recording.blocks.pages import NOTHING_RESIDENT, Residency, attributed_pages
from tracer.recording.blocks.tables import HeapTables
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector

# Noting which pages are resident, in case the process dies, may take this share of a CPU.
_RESIDENCY_SHARE, _RESIDENCY_SECONDS = 0.01, 0.2


class FaultTracer:
    """The page faults of some processes, through their execs."""

    def __init__(self) -> None:
        self.kernel = kernel = KernelChannel(["blocks/page_faults.c"])
        self.stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._before_exec: BeforeExec[HeapHistory] = BeforeExec(self._tables)
        self._heaps: list[HeapHistory] = []
        self._launched: Process | None = None
        # By mm_id: the pages at the start, and when they were last looked at.
        self._at_start: dict[int, Words] = {}
        self._residency: dict[int, Residency] = {}
        # By mm_id, in nanoseconds on the kernel's clock. A reused pid overwrites the kernel's.
        self._exit_times: dict[int, int] = {}
        self._started = 0
        self._next_residency = 0.0
        kernel.on(const.EVENT_EXEC, self._on_exec_event)
        for event in ("exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def add(self, process: Process, *, is_launched: bool = False) -> None:
        require_64_bit(process)
        heap = HeapHistory(process, self.kernel.add_process(process).mm_id, time.monotonic_ns())
        self.stacks.modules.load_process(process)
        self._read_residency(heap)
        self._at_start[heap.mm_id] = self._residency.get(heap.mm_id, NOTHING_RESIDENT).pages
        self._heaps.append(heap)
        self._launched = process if is_launched else self._launched

    def start(self) -> None:
        for tracepoint in ("page_fault_user", "page_fault_kernel"):
            self.kernel.programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")
        self.kernel.set_recording(True)
        self._started = time.monotonic_ns()

    def poll(self) -> None:
        self.kernel.dispatch()
        elapsed = (time.monotonic_ns() - self._started) / 1e9
        running = [heap for heap in self._heaps if not heap.process.has_exited]
        if due := [heap for heap in running if heap.is_due(elapsed)]:
            origins = self._tables.origins()
            for heap in due:
                heap.add_sample(elapsed, origins)
        if elapsed >= self._next_residency:
            start = time.thread_time()
            for heap in running:
                self._read_residency(heap)
            cost = time.thread_time() - start
            self._next_residency = elapsed + max(_RESIDENCY_SECONDS, cost / _RESIDENCY_SHARE)
        self._tables.sweep()
        self._tables.make_room(self._tables.usage())

    def before_exit(self, pid: int) -> None:
        """Takes a last look at a process that is held."""
        for heap in self._heaps:
            if heap.process.pid == pid:
                self._read_residency(heap)

    def holders(self) -> list[Holder]:
        self.kernel.dispatch()
        heaps = (*self._before_exec.heaps, *self._heaps)
        return [holder for heap in heaps for holder in self._holders(heap)]

    def notes(self) -> Iterator[Caveat]:
        yield from self._before_exec.notes()
        yield from self.stacks.modules.notes()

    def _on_exec_event(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        for at, heap in enumerate(self._heaps):
            is_same = heap.process.pid == event.event.pid and not self._exit_times.get(heap.mm_id)
            if is_same and heap.mm_id < event.mm_id:
                heap.end_at_exec(event.time)
                self._before_exec.add(heap, heap, is_attached=heap.process is not self._launched)
                self._heaps[at] = heap.successor(event.mm_id, event.time)
        mm_ids = {heap.mm_id for heap in (*self._before_exec.heaps, *self._heaps)}
        self._residency = {key: each for key, each in self._residency.items() if key in mm_ids}

    def _read_residency(self, heap: HeapHistory) -> bool:
        """Returns False if its memory has gone, or the OOM killer is taking it."""
        with contextlib.suppress(OSError):
            residency, program = Residency.read(heap.process), str(heap.process.executable())
            task = self.kernel.describe(heap.process.live_folder())
            if task.mm_id == heap.mm_id and not task.is_oom_victim:
                self._residency[heap.mm_id], heap.program = residency, program
                return True
        return False

    def _holders(self, heap: HeapHistory) -> list[Holder]:
        if not (ended_at := heap.exec_time or self._exit_times.get(heap.mm_id)):
            ended_at = self._exit_times[heap.mm_id] = self.kernel.exit_time(heap.process.pid)
        is_there = not ended_at and self._read_residency(heap)
        faults = self._tables.blocks(heap.mm_id)
        residency = self._residency.get(heap.mm_id, NOTHING_RESIDENT)
        pages = attributed_pages(
            faults,
            self._at_start.get(heap.mm_id, NOTHING_RESIDENT.pages),
            residency if is_there else residency.with_later(faults),
        )
        origins = self._tables.origins()
        self.kernel.dispatch()
        elapsed = ((ended_at or time.monotonic_ns()) - self._started) / 1e9
        reading = heap.reading(self._started, elapsed, pages, OriginNames(origins, self.stacks))
        # The pages of a file or of a shared segment are no growth. A page written since is private.
        is_shared = ~index_in(residency.own, pages.address)[1]
        is_shared &= index_in(residency.pages, pages.address)[1]
        return page_holders(reading, is_shared)

"""`rss --stacks`: also traces page faults, to put growth on the code that first touched a page."""

import contextlib
import time
from dataclasses import replace

import numpy as np

from tracer.abi import const, struct
from tracer.analysis.holders import block_holders
from tracer.arrays import Words
from tracer.capture.model.heap import Holder, Source
from tracer.capture.model.processes import Ending
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Run
from tracer.commands.rss.investigation import RssInvestigation
from tracer.commands.rss.pages import NOTHING_RESIDENT, Residency, attributed_pages
from tracer.process.proc.loader import require_64_bit
from tracer.process.proc.process import Process
from tracer.process.ptrace.holds import Hold, HoldPolicy, Reason
from tracer.process.ptrace.launch import Launch
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.blocks.before_exec import BeforeExec
from tracer.recording.blocks.history import HeapHistory, OriginNames
from tracer.recording.blocks.tables import HeapTables
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector

# Noting which pages are resident, in case the process dies, may take this share of a CPU.
_RESIDENCY_SHARE, _RESIDENCY_SECONDS = 0.01, 0.2


class FaultsInvestigation(RssInvestigation):
    """The `rss` command with --stacks."""

    def __init__(self) -> None:
        super().__init__()
        self._kernel = kernel = KernelChannel(["blocks/page_faults.c"])
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._supervisor = PtraceSupervisor()
        self._first_hold: Hold | None = None
        self._before_exec: BeforeExec[HeapHistory] = BeforeExec(self._tables)
        self._heaps: list[HeapHistory] = []
        # By mm_id: the pages at the start, and when they were last looked at.
        self._at_start: dict[int, Words] = {}
        self._residency: dict[int, Residency] = {}
        # By mm_id, in nanoseconds on the kernel's clock. A reused pid overwrites the kernel's.
        self._exit_times: dict[int, int] = {}
        self._next_residency = self._started = 0.0
        self.ready_fds = [kernel.ready_fd, self._supervisor.ready_fd]
        kernel.on(const.EVENT_EXEC, self._on_exec_event)
        for event in ("exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def add(self, process: Process) -> None:
        require_64_bit(process)
        heap = HeapHistory(process, self._kernel.add_process(process).mm_id, time.monotonic_ns())
        self._stacks.modules.load_process(process)
        self._read_residency(heap)
        self._at_start[heap.mm_id] = self._residency.get(heap.mm_id, NOTHING_RESIDENT).pages
        super().add(process)
        self._heaps.append(heap)

    def add_launched(self, launch: Launch) -> None:
        self._first_hold = self._supervisor.start_command(launch, HoldPolicy(follows_forks=False))
        self._launched = launch.process
        self.add(launch.process)

    def start(self) -> str:
        for tracepoint in ("page_fault_user", "page_fault_kernel"):
            self._kernel.programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")
        self._kernel.set_recording(True)
        self._started = time.monotonic()
        return "the page faults"

    def poll(self, elapsed: float) -> None:
        if self._first_hold:
            self._supervisor.release(self._first_hold)
            self._first_hold = None
        self._kernel.dispatch()
        for hold in self._supervisor.holds():
            with contextlib.suppress(OSError):
                self._on_hold(hold)
            self._supervisor.release(hold)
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
        super().poll(elapsed)

    def ending_of(self, process: Process) -> Ending | None:
        return self._kernel.ending_of(process.pid)

    def stop(self) -> None:
        self._supervisor.stop_supervising()
        self._supervisor.let_go()
        self._kernel.set_recording(False)
        super().stop()

    def capture(self, run: Run) -> RssCapture:
        self._kernel.dispatch()
        heaps = (*self._before_exec.heaps, *self._heaps)
        holders = tuple(holder for heap in heaps for holder in self._holders(heap))
        notes = (*self._before_exec.notes(), *self._stacks.modules.notes())
        run = replace(run, dropped=self._kernel.dropped(), notes=(*run.notes, *notes))
        return replace(super().capture(run), holders=holders, has_stacks=True)

    def close(self) -> None:
        self._supervisor.close()
        self._kernel.close()

    def _on_hold(self, hold: Hold) -> None:
        """Loads the unwind tables at an exec, so that no walk has to wait for them."""
        for heap in (each for each in self._heaps if each.process.pid == hold.pid):
            if hold.reason == Reason.EXEC:
                self._stacks.modules.load_process(heap.process)
            else:
                self.settle()
                self._read_residency(heap)

    def _on_exec_event(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        for at, heap in enumerate(self._heaps):
            is_same = heap.process.pid == event.event.pid and not self._exit_times.get(heap.mm_id)
            if is_same and heap.mm_id < event.mm_id:
                heap.end_at_exec(event.time)
                self._before_exec.add(heap, heap, is_attached=not self._is_launched(heap.process))
                self._heaps[at] = heap.successor(event.mm_id, event.time)
        mm_ids = {heap.mm_id for heap in (*self._before_exec.heaps, *self._heaps)}
        self._residency = {key: each for key, each in self._residency.items() if key in mm_ids}

    def _read_residency(self, heap: HeapHistory) -> bool:
        """Returns False if its memory has gone, or the OOM killer is taking it."""
        with contextlib.suppress(OSError):
            residency, program = Residency.read(heap.process), str(heap.process.executable())
            task = self._kernel.describe(heap.process.live_folder())
            if task.mm_id == heap.mm_id and not task.is_oom_victim:
                self._residency[heap.mm_id], heap.program = residency, program
                return True
        return False

    def _holders(self, heap: HeapHistory) -> list[Holder]:
        if not (ended_at := heap.exec_time or self._exit_times.get(heap.mm_id)):
            ended_at = self._exit_times[heap.mm_id] = self._kernel.exit_time(heap.process.pid)
        is_there = not ended_at and self._read_residency(heap)
        faults = self._tables.blocks(heap.mm_id)
        residency = self._residency.get(heap.mm_id, NOTHING_RESIDENT)
        pages = attributed_pages(
            faults,
            self._at_start.get(heap.mm_id, NOTHING_RESIDENT.pages),
            residency if is_there else residency.with_later(faults),
        )
        origins = self._tables.origins()
        self._kernel.dispatch()
        elapsed = ended_at / 1e9 - self._started if ended_at else self._elapsed
        reading = heap.reading(elapsed, pages, OriginNames(origins, self._stacks))
        return block_holders(reading, np.ones(len(pages), bool), Source.FAULTS)

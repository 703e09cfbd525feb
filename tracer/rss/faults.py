"""`rss --stacks`: also traces page faults, to put growth on the code that first touched a page."""

import contextlib
import time
from dataclasses import replace

import numpy as np

from tracer.abi import const, struct
from tracer.capture.heap import Holder
from tracer.capture.rss import RssCapture
from tracer.capture.run import Run
from tracer.heap.before_exec import BeforeExec
from tracer.heap.holders import Ledger
from tracer.heap.probes import Function
from tracer.heap.tables import HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.rss.investigation import RssInvestigation
from tracer.rss.pages import NOTHING_RESIDENT, Residency, attributed_pages
from tracer.session.notes import Notes
from tracer.stacks.collector import StackCollector
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Escorting, Hold, Reason
from tracer.target.launch import Launch
from tracer.target.loader import require_64_bit
from tracer.target.memory import Words
from tracer.target.process import Process

# Noting which pages are resident, in case the process dies, may take this share of a CPU.
_RESIDENCY_SHARE, _RESIDENCY_SECONDS = 0.01, 0.2


class FaultsInvestigation(RssInvestigation):
    def __init__(self) -> None:
        super().__init__()
        self._kernel = kernel = Kernel(["blocks.c", "page_faults.c"])
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._supervisor = Supervisor()
        self._first_hold: Hold | None = None
        self._notes = Notes()
        self._before_exec = BeforeExec(self._tables, self._notes)
        self._heaps: list[TracedHeap] = []
        # By image: the pages at the start, and when they were last looked at.
        self._at_start: dict[int, Words] = {}
        self._residency: dict[int, Residency] = {}
        self._next_residency = self._started = 0.0
        self.ready_fds = [kernel.ready_fd, self._supervisor.ready_fd]
        kernel.on(const.EVENT_EXEC, self._on_exec_event)
        for event in ("exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def add(self, process: Process) -> None:
        require_64_bit(process)
        heap = TracedHeap(process, None if self._is_launched(process) else process)
        heap.enter_image(self._kernel.add_process(process).image, time.monotonic_ns())
        self._stacks.modules.load_process(process)
        self._read_residency(heap)
        self._at_start[heap.image] = self._residency.get(heap.image, NOTHING_RESIDENT).pages
        super().add(process)
        self._heaps.append(heap)

    def add_launched(self, launch: Launch) -> None:
        self._first_hold = self._supervisor.start_command(launch, Escorting(follows_forks=False))
        self._launched = launch.process
        self.add(launch.process)

    def start(self) -> str:
        for tracepoint in ("page_fault_user", "page_fault_kernel"):
            self._kernel.programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")
        self._kernel.control.recording, self._started = True, time.monotonic()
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
        if due := [heap for heap in running if heap.samples.is_due(elapsed)]:
            origins = self._tables.origins()
            for heap in due:
                heap.samples.add(elapsed, heap.sample(*origins))
        if elapsed >= self._next_residency:
            start = time.thread_time()
            for heap in running:
                self._read_residency(heap)
            cost = time.thread_time() - start
            self._next_residency = elapsed + max(_RESIDENCY_SECONDS, cost / _RESIDENCY_SHARE)
        self._tables.sweep()
        self._tables.make_room()
        super().poll(elapsed)

    def ending_of(self, process: Process) -> str | None:
        return self._kernel.describe_ending(process.pid)

    def stop(self) -> None:
        self._supervisor.stop_escorting()
        self._supervisor.let_go()
        self._kernel.control.recording = False
        super().stop()

    def capture(self, run: Run) -> RssCapture:
        self._kernel.dispatch()
        heaps = (*self._before_exec.heaps, *self._heaps)
        holders = tuple(holder for heap in heaps for holder in self._holders(heap))
        notes = (*self._notes, *self._before_exec.notes(), *self._stacks.modules.notes())
        run = replace(run, dropped=self._kernel.dropped(), notes=(*run.notes, *notes))
        return replace(super().capture(run), holders=holders, has_stacks=True)

    def close(self) -> None:
        self._supervisor.close()
        self._kernel.close()

    def _on_hold(self, hold: Hold) -> None:
        """At an exec, the unwind tables are loaded before it runs, so that no walk has to wait."""
        for heap in (each for each in self._heaps if each.process.pid == hold.pid):
            if hold.reason == Reason.EXEC:
                self._stacks.modules.load_process(heap.process)
            else:
                self.settle()
                self._read_residency(heap)

    def _on_exec_event(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        for heap in self._heaps:
            is_same = heap.process.pid == event.event.pid and not heap.ended_at
            if is_same and heap.image < event.image:
                self._before_exec.add(heap, event.time)
                heap.enter_image(event.image, event.time)
        images = {heap.image for heap in (*self._before_exec.heaps, *self._heaps)}
        self._residency = {key: each for key, each in self._residency.items() if key in images}

    def _read_residency(self, heap: TracedHeap) -> bool:
        """Returns False if its memory has gone, or the OOM killer is taking it."""
        with contextlib.suppress(OSError):
            residency, program = Residency.read(heap.process), str(heap.process.executable())
            task = self._kernel.describe(heap.process.live_folder())
            if task.image == heap.image and not task.is_oom_victim:
                self._residency[heap.image], heap.program = residency, program
                return True
        return False

    def _holders(self, heap: TracedHeap) -> list[Holder]:
        if not heap.ended_at and (ending := self._kernel.ending(heap.process.pid)):
            heap.ended_at = ending.time
        is_there = not heap.ended_at and self._read_residency(heap)
        faults = self._tables.blocks(heap.image)
        residency = self._residency.get(heap.image, NOTHING_RESIDENT)
        pages = attributed_pages(
            faults,
            self._at_start.get(heap.image, NOTHING_RESIDENT.pages),
            residency if is_there else residency.with_later(faults),
        )
        origins = self._tables.origins()
        self._kernel.dispatch()
        elapsed = heap.ended_at / 1e9 - self._started if heap.ended_at else self._elapsed
        ledger = Ledger(heap, origins, self._stacks, [Function("", None)], elapsed)
        found = ledger.heap_holders(
            pages, np.ones(len(pages), bool), time.monotonic_ns(), listed=False
        )
        return [
            replace(holder, source="faults", allocated_by=None, before_exec=heap.before_exec)
            for holder in found
        ]

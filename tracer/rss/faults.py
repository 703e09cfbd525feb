"""`rss --stacks`: also traces page faults, to put growth on the code that first touched a page."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracer.abi import const, struct
from tracer.capture.heap import Holder
from tracer.capture.rss import RssCapture
from tracer.capture.run import Run
from tracer.heap.holders import Ledger
from tracer.heap.probes import Function
from tracer.heap.tables import HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.rss.investigation import RssInvestigation
from tracer.rss.pages import attributed_pages, resident_pages
from tracer.stacks.collector import StackCollector
from tracer.target.escort import Escort, load_libraries
from tracer.target.launch import Launch
from tracer.target.loader import require_64_bit
from tracer.target.memory import Words
from tracer.target.process import Process
from tracer.target.ptrace import Tracee


class FaultsInvestigation(RssInvestigation):
    def __init__(self) -> None:
        super().__init__()
        self._kernel = kernel = Kernel(["blocks.c", "page_faults.c"])
        self._stacks = StackCollector(kernel)
        self._tables = HeapTables(kernel)
        self._escort = Escort(self, follow_forks=False)
        self._launch: Launch | None = None
        self._heaps: dict[int, TracedHeap] = {}
        self._at_start: dict[int, Words] = {}
        self._final: dict[int, list[Holder]] = {}
        self.ready_fds = [kernel.ready_fd]
        kernel.on(const.EVENT_EXEC, self._on_exec_event)
        for event in ("exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def add(self, process: Process) -> None:
        require_64_bit(process)
        self._stacks.modules.load_process(process)
        self._at_start[process.pid] = resident_pages(process)
        self._heaps[process.pid] = TracedHeap(
            process, image=self._kernel.add_process(process).image
        )
        super().add(process)

    def add_launched(self, launch: Launch) -> None:
        require_64_bit(launch.process)
        load_libraries(launch.process, launch.tracee)
        self.add(launch.process)
        self._launch = launch

    def start(self) -> str:
        for tracepoint in ("page_fault_user", "page_fault_kernel"):
            self._kernel.programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")
        if self._launch:
            self._escort.adopt(self._launch.hand_over())
        self._kernel.control.recording = True
        return "the page faults"

    def poll(self, elapsed: float) -> None:
        self._escort.poll()
        self._kernel.dispatch()
        if due := [heap for heap in self._heaps.values() if heap.samples.is_due(elapsed)]:
            origins = self._tables.origins()
            for heap in due:
                heap.samples.add(elapsed, heap.sample(*origins))
        self._tables.sweep()
        self._tables.make_room()
        super().poll(elapsed)

    def stop(self) -> None:
        self._escort.release()
        self._kernel.control.recording = False
        self._kernel.programs.detach()
        super().stop()

    def capture(self, run: Run) -> RssCapture:
        holders: list[Holder] = []
        notes = list(run.notes)
        for pid, heap in self._heaps.items():
            try:
                holders += self._final[pid] if pid in self._final else self._holders(heap)
            except OSError:
                notes.append(f"{heap.process} has exited, and its pages with it.")
        run = replace(
            run, dropped=self._kernel.dropped(), notes=(*notes, *self._stacks.modules.notes())
        )
        return replace(super().capture(run), holders=tuple(holders), has_stacks=True)

    def close(self) -> None:
        self._escort.release()
        self._kernel.close()

    def on_fork(self, process: Process) -> None:
        """Children are not followed."""

    def on_exec(self, process: Process, tracee: Tracee) -> None:
        """Its unwind tables are loaded before it runs, so that no walk has to wait for them."""
        load_libraries(process, tracee)
        self._stacks.modules.load_process(process)

    def on_exit(self, process: Process, threads: Sequence[Tracee]) -> None:
        self.settle()
        with contextlib.suppress(OSError, KeyError):
            self._final[process.pid] = self._holders(self._heaps[process.pid])

    def _on_exec_event(self, record: bytes) -> None:
        event = struct.exec_event.from_buffer_copy(record)
        if heap := self._heaps.get(event.event.pid):
            self._tables.forget_image(heap.image)
            heap.enter_image(event.image)
            self._at_start[event.event.pid] = np.zeros(0, np.uint64)

    def _holders(self, heap: TracedHeap) -> list[Holder]:
        self._kernel.dispatch()
        pages = attributed_pages(
            heap.process, self._tables.blocks(heap.image), self._at_start[heap.process.pid]
        )
        origins = self._tables.origins()
        self._kernel.dispatch()
        ledger = Ledger(heap, origins, self._stacks, [Function("", None)], self._elapsed)
        found = ledger.heap_holders(
            pages, np.ones(len(pages), bool), time.monotonic_ns(), listed=False
        )
        return [replace(holder, source="faults", allocated_by=None) for holder in found]

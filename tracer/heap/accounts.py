"""Reads the kernel's tables for each traced process: while it runs, and for its report."""

import functools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracer.capture.heap import HeapActivity, Holder
from tracer.capture.sampling import chance
from tracer.heap.attachment import Attachment
from tracer.heap.coverage import misses_frees, unseen_activity
from tracer.heap.holders import Ledger
from tracer.heap.options import HeapOptions
from tracer.heap.overhead import cost_seconds
from tracer.heap.scanning import (
    CUT_SHORT,
    HAS_EXITED,
    BlockTable,
    doubting_frees,
    finished_stack,
    freed_unseen,
    scan_heap,
)
from tracer.heap.tables import NO_BLOCKS, NO_USAGE, Blocks, HeapTables
from tracer.heap.traced import TracedHeap
from tracer.kernel.calibration import TrapCosts, trap_costs
from tracer.kernel.maps import Records
from tracer.kernel.tracing import Kernel
from tracer.scan.scanner import Reachability, ScanFailed, Scanner
from tracer.session.progress import Progress
from tracer.stacks.collector import StackCollector
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Hold


class Accounts:
    def __init__(
        self,
        kernel: Kernel,
        stacks: StackCollector,
        tables: HeapTables,
        attachment: Attachment,
        supervisor: Supervisor,
        options: HeapOptions,
        progress: Progress,
    ) -> None:
        self._supervisor = supervisor
        self._progress = progress
        self._before_exec = attachment.before_exec
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._heaps = attachment.heaps
        self._functions = attachment.probes.functions
        self._options = options
        # On the kernel's clock, in nanoseconds.
        self.started_at = self.stopped_at = 0

    def read_usage(self) -> None:
        usage = self._tables.usage()
        for heap in (*self._heaps.values(), *self._before_exec.heaps):
            heap.usage = usage.get(heap.image, NO_USAGE)

    def total(self, counter: str) -> int:
        return sum(heap.usage[counter] for heap in self._heaps.values())

    def cost(self, heap: TracedHeap) -> float:
        return cost_seconds(heap.usage, self.trap_costs)

    def take_samples(self) -> None:
        elapsed = (time.monotonic_ns() - self.started_at) / 1e9
        for heap in self._heaps.values():
            # A launched program has yet to start its runtime, the first time.
            if heap.go and (heap.attached_root or self._kernel.control.recording):
                heap.go.poll(elapsed)
        running = (heap for heap in self._heaps.values() if not heap.process.has_exited)
        if due := [heap for heap in running if heap.samples.is_due(elapsed)]:
            origins = self._tables.origins()
            for heap in due:
                heap.samples.add(elapsed, heap.sample(*origins))

    def scan_running(self, heap: TracedHeap) -> None:
        self.scan(heap, Scanner.scan_paused if self._options.pause else Scanner.scan_gently)
        self._supervisor.let_go()

    def scan_at_exit(self, heap: TracedHeap, hold: Hold) -> None:
        def scan_held(scanner: Scanner) -> Reachability:
            # The kernel takes such a process's pages away at once, held or not.
            if self._kernel.describe(heap.process.live_folder()).is_oom_victim:
                raise ScanFailed("the OOM killer took its memory")
            if heap.attached_root and os.WTERMSIG(hold.wait_status) == signal.SIGKILL:
                raise ScanFailed("it was killed, and what is killed must go at once")
            dead = finished_stack(self._stacks, heap.process, hold.threads)
            found = scanner.scan_held(hold.threads, dead)
            if not self._supervisor.renew(hold):
                raise ScanFailed(HAS_EXITED)
            return found

        self.scan(heap, scan_held, hold)

    def scan(
        self, heap: TracedHeap, method: Callable[[Scanner], Reachability], hold: Hold | None = None
    ) -> None:
        def show_progress(describe: Callable[[], str]) -> None:
            if heap.is_cut_off:
                raise ScanFailed(CUT_SHORT)
            if self._progress.is_due():
                self._progress.show(f"Scanning {heap.process} for lost memory: {describe()}")
                if hold:
                    self._supervisor.renew(hold)

        if heap.final:
            return
        self.read_usage()
        if not self._options.scan or heap.is_cut_off:
            heap.not_scanned = CUT_SHORT if self._options.scan else "of --no-scan"
        elif heap.usage["blocks"]:
            source = BlockTable(heap, self._tables, self._functions)
            scanner = Scanner(
                self._kernel, self._supervisor, heap.process, source, heap.glibc, show_progress
            )
            with self._progress:
                scan_heap(self._kernel, heap, source, lambda: method(scanner))
            if heap.reachability and misses_frees(heap, self._options):
                heap.reachability = doubting_frees(heap.reachability, source)

    def report_on(
        self, heap: TracedHeap, *, has_exited: bool = False
    ) -> tuple[list[Holder], HeapActivity]:
        if not heap.ended_at and (ending := self._kernel.ending(heap.process.pid)):
            heap.ended_at = ending.time
        now = min(filter(None, (heap.ended_at, self.stopped_at, time.monotonic_ns())))
        options = self._options
        elapsed, rate = (now - self.started_at) / 1e9, options.sample
        self.read_usage()
        if heap.go and not heap.ended_at:
            heap.go.read(elapsed)
        go = heap.go if heap.go and not heap.go.problem else None
        # The probes stay for a scan, but what is allocated during it is not reported.
        blocks = heap.blocks
        if blocks is None:
            blocks = self._tables.blocks(heap.image) if heap.usage["blocks"] else NO_BLOCKS
        totals = heap.totals or self._tables.totals(heap.image)
        self._kernel.dispatch()
        ledger = Ledger(heap, totals.origins, self._stacks, self._functions, elapsed)

        shows_all = has_exited or heap.ended_at or heap.process.has_exited or not options.older
        newest = totals.time if shows_all else max(0, now - int(options.older * 1e9))
        is_held = ~freed_unseen(self._kernel, heap, blocks, totals, self._functions)
        shown, young = is_held & (blocks.time <= newest), is_held & (blocks.time > newest)
        holders = ledger.heap_holders(blocks, shown, now, listed=options.list_blocks, rate=rate)
        young_scale = 1 / chance(blocks.size[young], rate) if rate else np.ones(young.sum())
        mapped, allocators_own = ledger.mapping_holders(newest)
        history, peak = heap.moments(ledger.last_sample), ledger.peak(totals.level, self.started_at)
        explained = (peak.bytes if peak else 0) + self._young_mapped_bytes(heap, newest)
        is_over = self.stopped_at or has_exited or heap.not_scanned
        allocators = [go, *(each for each in heap.allocators if each.name)]
        activity = HeapActivity(
            heap.process.pid,
            ", ".join(map(str, filter(None, allocators))),
            heap.usage["allocations"] if heap.allocators else None,
            heap.usage["frees"] if heap.allocators else None,
            self.cost(heap),
            young_bytes=round((blocks.size[young] * young_scale).sum()),
            young_count=round(young_scale.sum()),
            young_lost_count=self._only_young_losses(heap, ledger, blocks, young),
            scan=heap.reachability.scan if heap.reachability else None,
            not_scanned=heap.not_scanned if is_over else "only the final report is scanned",
            peak=peak,
            history=history,
            untraced_children=0 if options.follow else heap.children,
            go_problem=heap.go.problem if heap.go else None,
            before_exec=heap.before_exec,
            ended_at=round(elapsed, 3) if heap.ended_at or has_exited else None,
            unseen=tuple(
                unseen_activity(
                    heap, options, history, explained, [*holders, *mapped], allocators_own
                )
            ),
        )
        holders = [*(go.holders() if go else ()), *holders, *mapped]
        if heap.before_exec:
            holders = [replace(each, before_exec=heap.before_exec) for each in holders]
        return holders, activity

    def _young_mapped_bytes(self, heap: TracedHeap, newest: int) -> int:
        return sum(each.end - each.start for each in heap.ranges.all if each.time > newest)

    def _only_young_losses(
        self, heap: TracedHeap, ledger: Ledger, blocks: Blocks, young: Records
    ) -> int:
        """The lost blocks of stacks that have no older one to show, and are not suppressed."""
        found = heap.reachability
        if not found or found.scan.doubts or not (chosen := found.unreached & young).any():
            return 0
        chosen &= ~np.isin(blocks.origin, blocks.origin[found.unreached & ~young])
        return sum(
            holder.count
            for holder in ledger.heap_holders(blocks, chosen, 0, listed=False)
            if not any(rule.matches(holder) for rule in self._options.suppressions)
        )

    @functools.cached_property
    def trap_costs(self) -> TrapCosts:
        return trap_costs(self._kernel.programs)

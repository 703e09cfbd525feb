"""Reads the kernel's tables for each traced process: while it runs, and for its report."""

import contextlib
import functools
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tracer.analysis.accounting import AccountHistory
from tracer.analysis.reading import NO_BLOCKS, AccountReading, Blocks, Range, Reading
from tracer.arrays import Flags, inside
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.coverage import Coverage, may_have_grown
from tracer.commands.leaks.options import HeapOptions
from tracer.commands.leaks.overhead import cost_seconds
from tracer.commands.leaks.results import HeapReading
from tracer.commands.leaks.scanning import ScanOutcome, are_from_glibc, freed_in_glibc
from tracer.kernel.calibration import TrapCosts, trap_costs
from tracer.memory.live_account import read_account
from tracer.memory.scan.live import live_image
from tracer.memory.sources.probes import Function
from tracer.process.image.image import variable_spans
from tracer.process.image.memory import PAGE, Checkpoint
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.pages import PageMap, touched_pages
from tracer.process.proc.process import Process
from tracer.recording.blocks.history import OriginNames
from tracer.recording.blocks.tables import NO_USAGE, HeapTables, Totals, Usage
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector

_QUICK_ACCOUNT_SECONDS = 0.1


class HeapReader:
    """Takes samples during the trace, and makes the reading that a report is computed from."""

    def __init__(
        self,
        kernel: KernelChannel,
        stacks: StackCollector,
        tables: HeapTables,
        functions: Sequence[Function],
        options: HeapOptions,
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._functions = functions
        self._options = options
        # On the kernel's clock, in nanoseconds.
        self._started_at = self._stopped_at = 0
        # By mm_id: the accounts at the start and at the end of the trace.
        self._first: dict[int, AccountReading | None] = {}
        self._last: dict[int, AccountReading | None] = {}

    def start(self) -> None:
        self._started_at = time.monotonic_ns()

    def stop(self, heaps: Collection[Attachment]) -> None:
        """Takes the last sample. The processes go on changing while they are scanned."""
        self._stopped_at, origins = time.monotonic_ns(), self._tables.origins()
        elapsed = (self._stopped_at - self._started_at) / 1e9
        for heap in heaps:
            if not (heap.is_detached or heap.process.has_exited):
                heap.history.add_sample(elapsed, origins, heap.go_bytes)

    @property
    def has_stopped(self) -> bool:
        return bool(self._stopped_at)

    @functools.cached_property
    def trap_costs(self) -> TrapCosts:
        return trap_costs(self._kernel.programs)

    def usage(self, heap: Attachment) -> Usage:
        return self._tables.usage().get(heap.mm_id, NO_USAGE)

    def open_account(self, heap: Attachment, checkpoint: Checkpoint) -> None:
        self._first[heap.mm_id] = read_account(heap.process, checkpoint)

    def close_account(self, heap: Attachment, checkpoint: Checkpoint) -> None:
        self._last[heap.mm_id] = read_account(heap.process, checkpoint)

    def first_account(self, heap: Attachment) -> AccountReading | None:
        return self._first.get(heap.mm_id)

    def take_samples(self, heaps: Collection[Attachment]) -> None:
        elapsed = (time.monotonic_ns() - self._started_at) / 1e9
        for heap in heaps:
            # A launched program has yet to start its runtime, the first time.
            if heap.go and (heap.attached_root or self._kernel.is_recording):
                heap.go.poll(elapsed)
        if due := [heap for heap in heaps if heap.history.is_due(elapsed)]:
            origins = self._tables.origins()
            for heap in due:
                heap.history.add_sample(elapsed, origins, heap.go_bytes)

    def read(
        self, heap: Attachment, outcome: ScanOutcome | None, *, is_exiting: bool = False
    ) -> HeapReading:
        """Reads all that is known of one heap now.

        `outcome` is None while the trace goes on. `is_exiting` is for one held at its exit.
        """
        process, history, older = heap.process, heap.history, self._options.older
        if history.before_exec and not (outcome and outcome.reachability):
            outcome = ScanOutcome(not_scanned=Caveat(CaveatKind.CALLED_EXEC))
        outcome = outcome or ScanOutcome(
            not_scanned=None if self.has_stopped else Caveat(CaveatKind.NOT_FINAL)
        )
        ended_at = history.exec_time or self._kernel.exit_time(process.pid)
        now = min(filter(None, (ended_at, self._stopped_at, time.monotonic_ns())))
        elapsed, usage = (now - self._started_at) / 1e9, self.usage(heap)
        if heap.go and not ended_at:
            heap.go.read(elapsed)

        blocks = outcome.blocks
        if blocks is None:
            blocks = self._tables.blocks(heap.mm_id) if usage["blocks"] else NO_BLOCKS
        totals = outcome.totals or self._tables.totals(heap.mm_id)
        # The stacks and the mappings that go with those tables may still be on their way.
        self._kernel.dispatch()
        names = OriginNames(totals.origins, self._stacks, [each.name for each in self._functions])
        recorded = history.reading(self._started_at, elapsed, blocks, names, heap.go_bytes)
        freed = outcome.reachability.freed if outcome.reachability else np.zeros(len(blocks), bool)
        if not (outcome.reachability or ended_at) and heap.may_miss_frees(usage):
            freed = self._freed_unseen(heap, blocks, totals)
        ranges = tuple(history.ranges.all)
        # The scan begins a moment after the trace has ended. What came between is left out.
        is_cut = older or (self.has_stopped and outcome.reachability)
        shows_all = is_exiting or ended_at or process.has_exited or not is_cut
        return HeapReading(
            replace(recorded, reachability=outcome.reachability, survey=outcome.survey),
            self._coverage(heap, usage, recorded),
            (outcome.earlier_totals or totals).peak(heap.mm_id, self._started_at),
            tuple(heap.allocators),
            freed,
            ranges,
            None if ended_at else _resident_bytes(process, ranges),
            heap.go.reading() if heap.go else None,
            now=now,
            newest=totals.time if shows_all else max(0, now - int(older * 1e9)),
            has_ended=bool(ended_at or is_exiting),
            not_scanned=outcome.not_scanned,
            cost_seconds=cost_seconds(usage, self.trap_costs),
            children=heap.children,
            history=self._account_history(heap, usage, recorded, outcome, is_exiting=is_exiting),
            is_cut_off=heap.is_cut_off,
            census=outcome.census,
        )

    def _account_history(
        self,
        heap: Attachment,
        usage: Usage,
        recorded: Reading,
        outcome: ScanOutcome,
        *,
        is_exiting: bool,
    ) -> AccountHistory | None:
        if not (moments := recorded.moments):
            return None
        first, last = self._first.get(heap.mm_id), self._last.get(heap.mm_id)
        # A process that was killed must go at once, and a long walk would hold a trace up.
        is_quick = not self.has_stopped and first and first.seconds < _QUICK_ACCOUNT_SECONDS
        if (not outcome.not_scanned if is_exiting else is_quick) and not recorded.before_exec:
            last = read_account(heap.process)
        counts_frees = not (self._options.sample or heap.is_cut_off)
        return AccountHistory(
            [each.time for each in moments],
            [each.resident for each in moments],
            first,
            last,
            is_new=heap.history.began_with_exec or not (heap.attached_root or heap.is_followed),
            old_frees=usage["other_frees"] if counts_frees else None,
        )

    def _freed_unseen(self, heap: Attachment, blocks: Blocks, totals: Totals) -> Flags:
        """Returns which blocks were freed by a call that went around the gate or met no probe."""
        with contextlib.suppress(OSError):
            if heap.glibc and len(blocks):
                freed = freed_in_glibc(live_image(self._kernel, heap.process), heap.glibc, blocks)
                return freed & are_from_glibc(blocks, totals, self._functions)
        return np.zeros(len(blocks), bool)

    def _coverage(self, heap: Attachment, usage: Usage, recorded: Reading) -> Coverage:
        is_partial = bool(
            heap.go or heap.has_leak_sanitizer or heap.is_cut_off or recorded.before_exec
        )
        needs_statics = not is_partial and may_have_grown(recorded.moments)
        return Coverage(
            heap.process.info,
            usage,
            frozenset(heap.source.missed_files),
            has_unknown_frees=heap.misses_frees(usage, self._options) and not heap.glibc,
            is_partial=is_partial,
            was_running=bool(heap.attached_root),
            static_bytes=_static_bytes(heap.process) if needs_statics else 0,
        )


def _resident_bytes(process: Process, ranges: Sequence[Range]) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError), PageMap(process) as pagemap:
        return tuple(PAGE * sum(map(len, pagemap.in_use(each.start, each.end))) for each in ranges)
    return None


def _static_bytes(process: Process) -> int:
    """Returns what it has touched of its globals and its first stack, which no call allocates."""
    with contextlib.suppress(OSError):
        data = variable_spans(loaded_objects(process))
        mappings = read_mappings(process)
        data += [(each.start, each.end) for each in mappings if each.path == "[stack]"]
        return int(inside(touched_pages(process, mappings), data).sum()) * PAGE
    return 0

"""Has a traced process scanned, if the record of its blocks can be trusted for that."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.analysis.blame import own_frame_index
from tracer.analysis.reading import NO_BLOCKS, AccountReading, Blocks, Reachability, Survey
from tracer.arrays import Flags, Span, Words
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Scan
from tracer.commands.leaks.attachment import Attachment
from tracer.commands.leaks.options import HeapOptions
from tracer.memory.allocators.search import GLIBC
from tracer.memory.block_types.finder import Typed
from tracer.memory.glibc.chunks import NO_CHUNKS, Chunks, walk_chunks
from tracer.memory.glibc.free_lists import look_listed
from tracer.memory.reachability.extents import Extents
from tracer.memory.reachability.first_pass import Links, Observer, link_blocks
from tracer.memory.reachability.graph import TooManyPointers
from tracer.memory.reachability.nodes import Nodes, Recorded
from tracer.memory.reachability.root_names import RootNames
from tracer.memory.reachability.roots import Place
from tracer.memory.scan.scanner import ScanFailed, Scanned, Scanner
from tracer.memory.scan.walked import TooManyBlocks, WalkedBlocks, link_and_type
from tracer.memory.sources.probes import Function
from tracer.memory.survey import survey_of
from tracer.process.image.image import LoadedObject, ProcessImage
from tracer.process.image.memory import Checkpoint
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process, Stat
from tracer.process.ptrace.holds import Hold
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.process.ptrace.thread import HeldThread
from tracer.recording.blocks.tables import HeapTables, Totals, Usage
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector
from tracer.session.progress import Interrupted, Progress

# A walk for each save would hold the trace up. In a larger process, only the headers are read.
_MAX_PAGES_WALKED_WITH_NO_SCAN = 2**16
# With no traced block left, a process is scanned only for its older ones, if it has this many.
_LEAST_OLDER_BLOCKS = 16
_BUFFER = 2**16
_TABLE_READS, _MAX_BLOCKS_READ_AGAIN = 3, 100_000


@dataclass(frozen=True)
class ScanOutcome:
    """What a scan found, or why there was none."""

    reachability: Reachability | None = None
    not_scanned: Caveat | None = None
    # The tables as the scan began. The probes stay for it, but what comes later is not reported.
    blocks: Blocks | None = None
    totals: Totals | None = None
    # From just before the scan, which the peak must not take in either.
    earlier_totals: Totals | None = None
    survey: Survey | None = None
    # A census stands in for the scan once the probes are off.
    census: Scan | None = None


class BlockTable:
    """The kernel's record of one heap's blocks, as a scan asks for it."""

    def __init__(
        self,
        tables: HeapTables,
        heap: Attachment,
        functions: Sequence[Function],
        older: Words,
        *,
        may_miss_frees: bool,
    ) -> None:
        """`older` has the blocks that glibc had handed out at the start of the trace."""
        self._older = older
        self.typed: Typed | None = None
        self._tables = tables
        self._mm_id, self._glibc = heap.mm_id, heap.glibc
        self._functions = functions
        self.may_miss_frees = may_miss_frees
        # All that `link` found, and the part that it gave to the scan.
        self.tables_read = ScanOutcome()
        self.scanned = NO_BLOCKS
        self._arenas = 0
        self._resizes = ["realloc" in each.name for each in functions]
        self.from_glibc = self._freed = np.zeros(0, bool)

    def link(
        self, image: ProcessImage, before: int, checkpoint: Checkpoint, observe: Observer
    ) -> Links:
        blocks, totals = self._read_tables(checkpoint)
        self.tables_read = ScanOutcome(blocks=blocks, totals=totals)
        # A buffer that is resized all the time is always too new to judge, and must not vanish.
        is_resized = _made_by(blocks, totals, self._resizes)
        self.scanned = blocks.where(
            (blocks.time <= before) | (is_resized & (blocks.size >= _BUFFER))
        )
        self.from_glibc = ours = are_from_glibc(self.scanned, totals, self._functions)
        starts, sizes = self.scanned.address, self.scanned.size
        chunks, self._freed = self.walk(image), np.zeros(len(starts), bool)
        self._arenas = len(chunks.tops)
        if self.may_miss_frees and self._glibc:
            self._freed[ours] = chunks.have_freed(image.memory, starts[ours], sizes[ours])

        def link(nodes: Nodes, walked: Chunks) -> Links:
            links, self.typed = link_and_type(image, observe, nodes, walked)
            return links

        left_out = self._freed | (self.scanned.time > before)
        return link_blocks(Recorded(starts, sizes, ours, left_out, self._older), chunks, link)

    def _read_tables(self, checkpoint: Checkpoint) -> tuple[Blocks, Totals]:
        """A buffer that moves while the table is read can be missed, so that is read again."""
        for _ in range(_TABLE_READS):
            blocks = self._tables.blocks(self._mm_id, checkpoint)
            totals = self._tables.totals(self._mm_id)
            keys, rows = totals.origins
            is_buffer = np.array(self._resizes, bool)[rows["function"]] & (rows["bytes"] >= _BUFFER)
            wanted = keys[is_buffer & (rows["mm_id"] == self._mm_id)]
            if len(blocks) > _MAX_BLOCKS_READ_AGAIN or np.isin(wanted, blocks.origin).all():
                break
        return blocks, totals

    def walk(self, image: ProcessImage) -> Chunks:
        return walk_chunks(image, self._glibc.mapping.path) if self._glibc else NO_CHUNKS

    def may_be_free(self, image: ProcessImage, extents: Extents) -> Flags:
        if not len(self._older):
            return np.zeros(len(extents), bool)
        return look_listed(image.memory, extents.starts, extents.usable, self._arenas)

    def still_held(self, image: ProcessImage, nodes: Nodes, chosen: Flags) -> Flags:
        among_blocks = nodes.is_node.copy()
        among_blocks[nodes.is_node] = chosen[nodes.is_recorded]
        is_traced, extents = nodes.is_recorded[chosen], nodes.extents.where(chosen)
        is_held = np.ones(len(extents), bool)
        if not is_traced.all():
            is_held = self.walk(image).has_same(extents.starts, extents.usable)
        is_held[is_traced] = self._tables.still_held(self._mm_id, self.scanned.where(among_blocks))
        return is_held

    def reachability(self, found: Scanned) -> Reachability:
        """Returns what a scan has found about the blocks that `link` gave it."""
        nodes = found.links.nodes
        held_by = np.full(len(nodes.is_node), Place.REGISTER, np.uint64)
        held_by[nodes.is_node] = found.held_by[nodes.is_recorded]
        indirect = np.zeros(len(nodes.is_node), bool)
        all_indirect = found.links.graph.indirectly_lost(found.held_by == 0)
        indirect[nodes.is_node] = all_indirect[nodes.is_recorded]
        is_lower_bound = found.scan.is_lower_bound or not self.from_glibc.all()
        # A doubt that is only about older blocks keeps those from being reported, and no more.
        doubts = () if held_by.all() else found.scan.doubts
        scan = replace(found.scan, is_lower_bound=is_lower_bound, doubts=doubts)
        return Reachability(scan, held_by, indirect, self._freed, RootNames(found.image).describe)


class HeapScanner:
    """Scans traced heaps: while they run, or while they are held at their exit."""

    def __init__(
        self,
        kernel: KernelChannel,
        stacks: StackCollector,
        tables: HeapTables,
        functions: Sequence[Function],
        supervisor: PtraceSupervisor,
        options: HeapOptions,
        progress: Progress,
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._tables = tables
        self._functions = functions
        self._supervisor = supervisor
        self._options = options
        self._progress = progress

    def scan_running(
        self, heap: Attachment, usage: Usage, first: AccountReading | None
    ) -> ScanOutcome:
        """`first` is its account at the start of the trace."""
        method = Scanner.scan_paused if self._options.pause else Scanner.scan_gently
        earlier = self._tables.totals(heap.mm_id)
        outcome = self._scan(heap, usage, method, first)
        self._supervisor.let_go()
        return replace(outcome, earlier_totals=earlier)

    def scan_at_exit(self, heap: Attachment, usage: Usage, hold: Hold) -> ScanOutcome:
        def scan_held(scanner: Scanner) -> Scanned:
            # The kernel takes such a process's pages away at once, held or not.
            if self._kernel.describe(heap.process.live_folder()).is_oom_victim:
                raise ScanFailed(CaveatKind.OOM_KILLED)
            if heap.attached_root and os.WTERMSIG(hold.wait_status) == signal.SIGKILL:
                raise ScanFailed(CaveatKind.WAS_KILLED)
            dead = finished_stack(self._stacks, heap.process, hold.threads)
            found = scanner.scan_held(hold.threads, dead)
            if not self._supervisor.renew(hold):
                raise ScanFailed(CaveatKind.HAS_EXITED)
            return found

        return self._scan(heap, usage, scan_held, None, hold)

    def _scan(
        self,
        heap: Attachment,
        usage: Usage,
        method: Callable[[Scanner], Scanned],
        first: AccountReading | None,
        hold: Hold | None = None,
    ) -> ScanOutcome:
        def show_progress(describe: Callable[[], str]) -> None:
            if heap.is_cut_off and not is_census:
                raise ScanFailed(CaveatKind.PROBES_REMOVED)
            if self._progress.is_due():
                self._progress.show(f"Scanning {heap.process} for lost memory: {describe()}")
                if hold:
                    self._supervisor.renew(hold)

        is_census, older = heap.is_cut_off, first.starts if first else NO_BLOCKS.address
        if not self._options.scan:
            return ScanOutcome(not_scanned=Caveat(CaveatKind.SCAN_TURNED_OFF))
        if is_census and not (first and first.is_whole and _uses_only_glibc(heap)):
            return ScanOutcome(not_scanned=Caveat(CaveatKind.PROBES_REMOVED))
        if not usage["blocks"] and len(older) < _LEAST_OLDER_BLOCKS and not is_census:
            return ScanOutcome()
        table = BlockTable(
            self._tables, heap, self._functions, older, may_miss_frees=heap.may_miss_frees(usage)
        )
        blocks = WalkedBlocks(heap.glibc.mapping.path) if is_census and heap.glibc else table
        try:
            if heap.is_blind and not is_census:
                raise ScanFailed(CaveatKind.PROBES_SILENT)
            with self._progress:
                scanned = method(
                    Scanner(self._kernel, self._supervisor, heap.process, blocks, show_progress)
                )
            # A followed child that has lost nothing is not reported, and waits meanwhile.
            is_reported = not (hold and heap.is_followed and scanned.held_by.all())
            survey = (
                survey_of(scanned, blocks.typed, older) if blocks.typed and is_reported else None
            )
            if is_census:
                return ScanOutcome(survey=survey, census=scanned.scan)
            found = self._trusted(heap, usage, table, table.reachability(scanned))
            return replace(
                table.tables_read, reachability=found, blocks=table.scanned, survey=survey
            )
        except ScanFailed as failure:
            reason = failure.caveat
        except TooManyPointers, TooManyBlocks:
            reason = Caveat(CaveatKind.TOO_MANY_POINTERS)
        except Interrupted:
            reason = Caveat(CaveatKind.SCAN_INTERRUPTED)
        except ProcessLookupError, FileNotFoundError:
            reason = Caveat(CaveatKind.HAS_EXITED)
        return replace(table.tables_read, not_scanned=reason)

    def _trusted(
        self, heap: Attachment, usage: Usage, table: BlockTable, found: Reachability
    ) -> Reachability:
        """Returns what still holds, given that a block whose free was missed would look lost."""
        if heap.is_cut_off:
            raise ScanFailed(CaveatKind.PROBES_REMOVED)
        if Caveat(CaveatKind.POINTERS_MOVE) in found.scan.doubts:
            raise ScanFailed(CaveatKind.POINTERS_MOVE)
        if self._kernel.dropped().events:
            raise ScanFailed(CaveatKind.EVENTS_DROPPED)
        if self._kernel.describe(heap.process.live_folder()).mm_id != heap.mm_id:
            raise ScanFailed(CaveatKind.CALLED_EXEC)
        # Only glibc's free blocks can be told, so under the others a missed free must be ruled out.
        if table.may_miss_frees and not heap.glibc and found.unreached.any():
            if heap.source.can_be_bypassed():
                raise ScanFailed(CaveatKind.FREE_AROUND_GATE)
            is_old = table.scanned.time < max(heap.complete_since, heap.source.complete_since)
            held_by = np.where(found.unreached & is_old, np.uint64(Place.REGISTER), found.held_by)
            found = replace(found, held_by=held_by)
        if heap.misses_frees(usage, self._options) and (found.unreached & ~table.from_glibc).any():
            doubts = (*found.scan.doubts, Caveat(CaveatKind.MAYBE_FREED))
            found = replace(found, scan=replace(found.scan, doubts=doubts))
        return found


def _uses_only_glibc(heap: Attachment) -> bool:
    return all(each.name == GLIBC for each in heap.allocators if each.name)


def freed_in_glibc(image: ProcessImage, glibc: LoadedObject, blocks: Blocks) -> Flags:
    """Returns which blocks glibc has back, for a report that has no scan to tell that."""
    is_small = len(image.memory.pages) <= _MAX_PAGES_WALKED_WITH_NO_SCAN
    chunks = walk_chunks(image, glibc.mapping.path) if is_small else NO_CHUNKS
    return chunks.have_freed(image.memory, blocks.address, blocks.size)


def are_from_glibc(blocks: Blocks, totals: Totals, functions: Sequence[Function]) -> Flags:
    return ~_made_by(blocks, totals, [each.allocator != GLIBC for each in functions])


def _made_by(blocks: Blocks, totals: Totals, is_chosen: Sequence[bool]) -> Flags:
    """`is_chosen` has a flag for each of the allocators' functions."""
    keys, origins = totals.origins
    chosen = np.array(is_chosen, bool)[origins["function"]] & (origins["bytes"] > 0)
    return np.isin(blocks.origin, keys[chosen])


def finished_stack(
    stacks: StackCollector, process: Process, threads: Sequence[HeldThread]
) -> list[Span]:
    """Returns the main thread's stack if that is no root.

    Once main has returned, what its thread's stack and registers still hold is stale.
    """
    if not any(thread.tid == process.pid for thread in threads):
        return []
    (stack,) = stacks.named([stacks.of_waiting_thread(process, process.pid)])
    exit_at = next((at for at, f in enumerate(stack.frames) if f.function == "exit"), None)
    if exit_at is None or stack.cut:
        return []
    # In a static program, the C library's frames are told by their names alone.
    caller = stack.frames[exit_at + 1].function or ""
    if not caller.startswith("__libc_start") and own_frame_index(stack) != len(stack.frames) - 1:
        return []
    top = Stat.read(process.folder).stack_start
    return [(each.start, top) for each in read_mappings(process) if each.path == "[stack]"]

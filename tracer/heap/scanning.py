"""Has a traced process scanned, if the record of its blocks can be trusted for that."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tracer.allocators.search import GLIBC
from tracer.capture.blame import own_frame_index
from tracer.capture.heap import SCAN_INTERRUPTED
from tracer.heap.probes import Function
from tracer.heap.tables import Blocks, HeapTables, Totals
from tracer.heap.traced import TracedHeap
from tracer.kernel.pages import touched_pages
from tracer.kernel.tracing import Kernel
from tracer.scan.chunks import NO_CHUNKS, walk_chunks
from tracer.scan.graph import TooManyPointers
from tracer.scan.roots import Place
from tracer.scan.scanner import Reachability, ScanFailed
from tracer.scan.threads import ThreadWatch
from tracer.session.progress import Interrupted
from tracer.stacks.collector import StackCollector
from tracer.supervisor.thread import HeldThread
from tracer.target.mappings import read_mappings
from tracer.target.memory import Checkpoint, Flags, LiveMemory, Span, Words
from tracer.target.process import Process, Stat

CUT_SHORT = "tracing was cut short, and a block that was freed since could look lost"
HAS_EXITED = "it has exited. A command that memtrace launches is scanned as it exits"
# A walk for each save would hold the trace up. In a larger process, only the headers are read.
_MAX_PAGES_WALKED_WITH_NO_SCAN = 2**16


class BlockTable:
    def __init__(self, heap: TracedHeap, tables: HeapTables, functions: Sequence[Function]) -> None:
        self._heap = heap
        self._tables = tables
        self.may_miss_frees = heap.may_miss_frees
        self._functions = functions

    def read(self, before: int, checkpoint: Checkpoint) -> tuple[Words, Words, Flags]:
        blocks = self._tables.blocks(self._heap.image, checkpoint)
        self._heap.blocks, self._heap.totals = blocks, self._tables.totals(self._heap.image)
        self.blocks = blocks = blocks.where(blocks.time <= before)
        self.from_glibc = are_from_glibc(blocks, self._heap.totals, self._functions)
        return blocks.address, blocks.size, self.from_glibc

    def still_held(self, chosen: Flags) -> Flags:
        return self._tables.still_held(self._heap.image, self.blocks.where(chosen))


def are_from_glibc(blocks: Blocks, totals: Totals, functions: Sequence[Function]) -> Flags:
    keys, origins = totals.origins
    is_glibc = np.array([each.allocator == GLIBC for each in functions], bool)
    return ~np.isin(blocks.origin, keys[~is_glibc[origins["function"]] & (origins["bytes"] > 0)])


def scan_heap(
    kernel: Kernel, heap: TracedHeap, source: BlockTable, scan: Callable[[], Reachability]
) -> None:
    """Leaves the result, or the reason why there is none, in `heap`."""
    try:
        if heap.is_blind:
            raise ScanFailed("its probes fell silent, and a block that was freed could look lost")
        reachability = scan()
        if heap.is_cut_off:
            raise ScanFailed(CUT_SHORT)
        # A block whose free was missed would look lost.
        if kernel.dropped().events:
            raise ScanFailed("events were dropped, and a block that was freed could look lost")
        if kernel.describe(heap.process.live_folder()).image != heap.image:
            raise ScanFailed("it called exec")
        # Only glibc's free blocks can be told, so under the others a missed free must be ruled out.
        if heap.may_miss_frees and not heap.glibc and reachability.unreached.any():
            if heap.gate and heap.gate.can_be_bypassed():
                raise ScanFailed(
                    "it can call free through a pointer, around the gate; use --sample"
                )
            since = max(heap.complete_since, heap.gate.complete_since if heap.gate else 0)
            reachability.held_by[reachability.unreached & (source.blocks.time < since)] = (
                Place.REGISTER
            )
        heap.blocks, heap.reachability = source.blocks, reachability
    except ScanFailed as reason:
        heap.not_scanned = str(reason)
    except TooManyPointers:
        heap.not_scanned = "it holds more pointers than memtrace has room for"
    except Interrupted:
        heap.not_scanned = SCAN_INTERRUPTED
    except (ProcessLookupError, FileNotFoundError):
        heap.not_scanned = HAS_EXITED


def doubting_frees(found: Reachability, source: BlockTable) -> Reachability:
    """Only of glibc's blocks can the scan tell whether they are free."""
    if not (found.unreached & ~source.from_glibc).any():
        return found
    doubts = (*found.scan.doubts, "they may have been freed by a path that memtrace does not see")
    return replace(found, scan=replace(found.scan, doubts=doubts))


def freed_unseen(
    kernel: Kernel, heap: TracedHeap, blocks: Blocks, totals: Totals, functions: Sequence[Function]
) -> Flags:
    """Which blocks glibc has back, from a call that went around the gate or met no probe."""
    if heap.reachability:
        return heap.reachability.freed
    with contextlib.suppress(OSError):
        if heap.may_miss_frees and heap.glibc and len(blocks) and not heap.ended_at:
            process, mappings = heap.process, read_mappings(heap.process)
            memory = LiveMemory(process, touched_pages(process, mappings))
            chunks = NO_CHUNKS
            if len(memory.pages) <= _MAX_PAGES_WALKED_WITH_NO_SCAN:
                threads = ThreadWatch(kernel, process).roots.values()
                pointers = [each.thread_pointer for each in threads]
                chunks = walk_chunks(memory, mappings, heap.glibc, pointers)
            freed = chunks.have_freed(memory, blocks.address, blocks.size)
            return freed & are_from_glibc(blocks, totals, functions)
    return np.zeros(len(blocks), bool)


def finished_stack(
    stacks: StackCollector, process: Process, threads: Sequence[HeldThread]
) -> list[Span]:
    """Once main has returned, what its thread's stack and registers still hold is stale."""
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

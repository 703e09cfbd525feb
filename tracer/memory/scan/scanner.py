"""Scans a process for pointers to its blocks, as gently as its size and activity allow."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tracer.analysis.reading import Reachability
from tracer.arrays import Flags, Span, Words, inside
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Scan
from tracer.kernel.memory import KernelMemory
from tracer.memory.glibc.chunks import NO_CHUNKS, Chunks, walk_chunks
from tracer.memory.reachability.first_pass import Links, link_blocks
from tracer.memory.reachability.graph import Roots
from tracer.memory.reachability.nodes import Recorded
from tracer.memory.reachability.roots import Place, RootNames, dead_stack_spans
from tracer.memory.reachability.unreached import Unreached
from tracer.memory.scan.file_roots import FileRoots
from tracer.memory.scan.kernel_roots import KernelRoots
from tracer.memory.scan.live import ThreadWatch, stopped_thread
from tracer.memory.scan.moving import Confirmation, PageHashes
from tracer.memory.scan.protected_pages import ProtectedPages
from tracer.memory.scan.snapshot import Snapshotter
from tracer.process.image.image import LoadedObject, ProcessImage, ThreadState
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Checkpoint, Memory
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process
from tracer.process.ptrace.session import TooSlow
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.process.ptrace.thread import HeldThread
from tracer.recording.channel import KernelChannel
from tracer.units import counted, format_size

_PAUSE_ATTEMPTS = 5


class RecordedBlocks(Protocol):
    """What the scanner needs to know about the blocks that were traced."""

    may_miss_frees: bool

    def read(self, before: int, checkpoint: Checkpoint) -> tuple[Words, Words, Flags]:
        """The blocks made before that time and still held, in order.

        Their addresses, their sizes, and whether each is from glibc's allocator.
        """

    def still_held(self, chosen: Flags) -> Flags:
        """Which of those that `read` gave have not been freed since."""


@dataclass(frozen=True)
class _Reading:
    """What the first pass found, with the stale roots taken out."""

    image: ProcessImage
    recorded: Recorded
    links: Links
    below_stacks: Roots
    # Whether the process ran during the pass.
    has_run: bool


class ScanFailed(Exception):
    """A process cannot be scanned, for the reason in `caveat`."""

    def __init__(self, kind: CaveatKind) -> None:
        super().__init__(kind)
        self.caveat = Caveat(kind)


class Scanner:
    """The search for lost blocks in one process."""

    def __init__(
        self,
        kernel: KernelChannel,
        supervisor: PtraceSupervisor,
        process: Process,
        blocks: RecordedBlocks,
        glibc: LoadedObject | None,
        progress: Callable[[Callable[[], str]], None],
    ) -> None:
        """`progress` is called often, with a function that says how far the scan is."""
        self._kernel = kernel
        self._supervisor = supervisor
        self._process = process
        self._blocks = blocks
        self._glibc = glibc
        self._started = time.monotonic()
        self._hashes = PageHashes()
        self._step = "finding its pages"
        self._checkpoint: Checkpoint = lambda: progress(lambda: self._step)
        self._held = KernelRoots(KernelMemory(kernel.programs), process, self._checkpoint)
        self._unreadable: set[int] = set()
        self._snapshotter = Snapshotter(kernel, supervisor, process, self._held, self._unreadable)
        self._mappings: list[Mapping] = []
        self._objects = loaded_objects(process)

    def scan_gently(self) -> Reachability:
        """Scans a running process, and pauses no thread for over 10 ms."""
        now = time.monotonic_ns()
        if snapshot := self._snapshotter.take(self._touched_pages):
            return self._result(self._read(snapshot.memory, snapshot.threads, now))
        watch = ThreadWatch(self._kernel, self._process)
        threads = list(watch.roots.values())
        return self._result(self._read(self._live_memory(), threads, now, watch=watch))

    def scan_paused(self) -> Reachability:
        """A thread that must not be stopped has to sleep through it."""
        for _ in range(_PAUSE_ATTEMPTS):
            watch = ThreadWatch(self._kernel, self._process)
            tids = watch.stoppable(watch.roots)
            try:
                with self._supervisor.paused(self._process, tids, math.inf) as pause:
                    # One may have been started, or woken, just before the others stopped.
                    if watch.have_run() - tids:
                        continue
                    threads = watch.with_stopped(pause.threads)
                    reading = self._read(self._live_memory(), threads, time.monotonic_ns())
                    self._held.read_all(self._mappings)
                    if watch.have_run() - tids:
                        raise ScanFailed(CaveatKind.THREAD_WOKE)
            except PermissionError:
                raise ScanFailed(CaveatKind.DEBUGGER_ATTACHED) from None
            except TooSlow:
                raise ScanFailed(CaveatKind.THREAD_NOT_STOPPED) from None
            return self._result(reading, self._supervisor.pause_seconds)
        raise ScanFailed(CaveatKind.THREADS_TOO_FAST)

    def scan_held(self, held: Sequence[HeldThread], dead: Sequence[Span] = ()) -> Reachability:
        """Scans a process whose threads are all stopped.

        A `dead` stack is no root, and nor are its thread's registers.
        """
        threads = list(map(stopped_thread, held))
        is_dead = inside(np.array([thread.sp for thread in threads], np.uint64), dead)
        threads = [
            replace(t, values=t.values[:0]) if d else t
            for t, d in zip(threads, is_dead, strict=True)
        ]
        return self._result(self._read(self._live_memory(), threads, time.monotonic_ns(), dead))

    def _live_memory(self) -> LiveMemory:
        return LiveMemory(self._process, self._touched_pages(), self._checkpoint, self._unreadable)

    def _touched_pages(self) -> Words:
        self._mappings = read_mappings(self._process)
        return touched_pages(self._process, self._mappings, self._checkpoint)

    def _walk(self, image: ProcessImage) -> Chunks:
        self._step = "walking its heap"
        return walk_chunks(image, self._glibc) if self._glibc else NO_CHUNKS

    def _read(
        self,
        memory: Memory,
        threads: Sequence[ThreadState],
        before: int,
        dead: Sequence[Span] = (),
        watch: ThreadWatch | None = None,
    ) -> _Reading:
        """Makes the first pass over the memory. `watch` is for a process that may be running."""

        def observe(pages: Words, rows: Words) -> None:
            if pages[0] == memory.pages[0]:
                self._hashes.end_pass(keep=False)
            share = memory.pages.searchsorted(pages[-1]) / len(memory.pages)
            self._step = f"{share:.0%} of {format_size(len(memory.pages) * PAGE)}"
            if watch:
                self._hashes.note(pages, rows)

        image = ProcessImage(self._mappings, memory, threads, self._objects)
        self._step = "listing its blocks"
        starts, sizes, from_glibc = self._blocks.read(before, self._checkpoint)
        chunks, freed = self._walk(image), np.zeros(len(starts), bool)
        if self._blocks.may_miss_frees and self._glibc:
            freed[from_glibc] = chunks.have_freed(memory, starts[from_glibc], sizes[from_glibc])
        recorded = Recorded(starts, sizes, from_glibc, freed)
        links = link_blocks(memory, recorded, chunks, observe)
        self._hashes.end_pass()
        if watch:
            self._held.read_first()
        if has_run := bool(watch and watch.have_run()):
            links = links.after_second_walk(self._walk(image))
        self._step = "following pointers"
        links.take_roots(links.chunks.stale)
        links.take_roots(dead)
        below_stacks = links.take_roots(dead_stack_spans(image))
        return _Reading(image, recorded, links, below_stacks, has_run)

    def _result(self, reading: _Reading, pause: float = 0) -> Reachability:
        links, nodes = reading.links, reading.links.nodes
        reached, unread, is_lower_bound = links.graph.reach(), set[Caveat](), False
        if not reached[nodes.is_recorded].all():
            unreached = Unreached(links, reached, self._held.take)
            unreached.keep_by_registers(
                np.concatenate([each.values for each in reading.image.threads])
            )
            without_weak = unreached.count_lost()
            unreached.graph.add_among(links.weak, unreached.chosen, reached)
            is_lower_bound = unreached.count_lost() < without_weak
            unread = self._search_further(reading, unreached)
            reached[unreached.chosen] = unreached.graph.reach()

        held_by = np.full(len(nodes.is_node), Place.REGISTER, np.uint64)
        indirect = np.zeros(len(nodes.is_node), bool)
        held_by[nodes.is_node] = reached[nodes.is_recorded]
        self._checkpoint()
        indirect[nodes.is_node] = links.graph.indirectly_lost(reached == 0)[nodes.is_recorded]
        # The rings of an io_uring keep the user data of requests that have ended.
        is_lower_bound |= any(each.is_io_uring for each in self._mappings)
        is_lower_bound |= not (reading.recorded.from_glibc.all() and links.chunks.is_complete)
        scan = Scan(
            len(reading.image.memory.pages) * PAGE,
            time.monotonic() - self._started,
            max(pause, self._snapshotter.longest_pause),
            is_exact=not reading.has_run,
            is_lower_bound=is_lower_bound,
            doubts=tuple(
                sorted(unread, key=lambda each: (list(CaveatKind).index(each.kind), each.name))
            ),
        )
        names = RootNames(reading.image)
        return Reachability(scan, held_by, indirect, reading.recorded.freed, names.describe)

    def _search_further(self, reading: _Reading, unreached: Unreached) -> set[Caveat]:
        """Searches the slow places, for as long as a block has no pointer.

        Returns what was not read.
        """
        protected = ProtectedPages(self._supervisor, self._process, self._checkpoint)
        files = FileRoots(self._process, self._checkpoint)
        if unreached.count_lost():
            self._held.read_all(self._mappings)
        if reading.has_run and unreached.count_lost():
            self._confirm(reading, unreached)
        self._step = "reading its protected pages and its files"
        for batches in (
            protected.batches(self._unreadable),
            files.mapped(self._mappings, reading.image.memory.pages),
        ):
            for pages, rows in batches if unreached.count_lost() else ():
                unreached.add_pages(pages, rows)
        for place, content in files.unnamed() if unreached.count_lost() else ():
            unreached.keep_by(place, content)
        unread = self._held.unread | protected.unread | files.unread
        return unread if unreached.count_lost() else set()

    def _confirm(self, reading: _Reading, unreached: Unreached) -> None:
        self._step = f"making sure of {counted(unreached.count_lost(), 'block')} with no pointer"
        confirmation = Confirmation(
            self._process,
            reading.image,
            self._held,
            self._snapshotter,
            unreached,
            self._hashes,
            reading.below_stacks,
            self._checkpoint,
        )
        if not confirmation.run():
            raise ScanFailed(CaveatKind.POINTERS_MOVE)
        self._held.read_all(self._mappings)
        # A block that has been freed since was reachable, and so was all that it pointed to.
        nodes = reading.links.nodes
        chosen = nodes.is_node.copy()
        chosen[nodes.is_node] = unreached.chosen[nodes.is_recorded]
        freed = np.flatnonzero(unreached.is_recorded)[~self._blocks.still_held(chosen)]
        unreached.graph.keep(freed.astype(np.int32), Place.REGISTER)

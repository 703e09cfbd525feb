"""Scans a process for pointers to its blocks, as gently as its size and activity allow."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tracer.arrays import Flags, Span, Words, inside
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Scan
from tracer.kernel.memory import KernelMemory
from tracer.memory.glibc.chunks import Chunks
from tracer.memory.reachability.extents import Extents, Pointers
from tracer.memory.reachability.first_pass import Links, Observer
from tracer.memory.reachability.graph import Roots
from tracer.memory.reachability.nodes import Nodes
from tracer.memory.reachability.roots import Place
from tracer.memory.reachability.unreached import Unreached, find_roots
from tracer.memory.scan.file_roots import FileRoots
from tracer.memory.scan.held_roots import HeldRoots
from tracer.memory.scan.kernel_roots import KernelRoots
from tracer.memory.scan.live import KernelThreads, ThreadReader, ThreadWatch, stopped_thread
from tracer.memory.scan.moving import Confirmation, PageHashes
from tracer.memory.scan.protected_pages import ProtectedPages
from tracer.memory.scan.queue_sizes import QueueSizes
from tracer.memory.scan.snapshot import Snapshotter
from tracer.memory.scan.stopped_threads import StoppedThreads
from tracer.process.image.image import ProcessImage, ThreadState, variable_spans
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, PAGE_WORDS, Checkpoint, CopiedMemory, Memory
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
_MAX_PAGES_OF_GLOBALS = 4096


class ScannedBlocks(Protocol):
    """The blocks that a scan judges: those that were traced, or all that glibc has handed out."""

    def link(
        self, image: ProcessImage, before: int, checkpoint: Checkpoint, observe: Observer
    ) -> Links:
        """Lists the blocks that were made before that time, and makes the first pass."""

    def walk(self, image: ProcessImage) -> Chunks:
        """Walks glibc's heap as it is now, if the process has one."""

    def may_be_free(self, image: ProcessImage, extents: Extents) -> Flags:
        """Marks the blocks that a walk of a running process may have taken for used."""

    def still_held(self, image: ProcessImage, nodes: Nodes, chosen: Flags) -> Flags:
        """Marks those of the chosen nodes that have not been freed since."""


@dataclass(frozen=True)
class Scanned:
    """A scan's blocks and pointers, with the address of a root that leads to each block, or 0."""

    image: ProcessImage
    links: Links
    held_by: Words
    scan: Scan


@dataclass(frozen=True)
class _Reading:
    """What the first pass found, with the stale roots taken out."""

    image: ProcessImage
    links: Links
    below_stacks: Roots
    # Whether the process ran during the pass.
    has_run: bool
    # Where the globals pointed just before the blocks were listed.
    earlier_roots: Roots


class ScanFailed(Exception):
    """A process cannot be scanned, for the reason in `caveat`."""

    def __init__(self, kind: CaveatKind) -> None:
        super().__init__(kind)
        self.caveat = Caveat(kind)


class Scanner:
    """The search for lost blocks in one process."""

    def __init__(
        self,
        kernel: KernelChannel | None,
        supervisor: PtraceSupervisor,
        process: Process,
        blocks: ScannedBlocks,
        progress: Callable[[Callable[[], str]], None],
    ) -> None:
        """`progress` is called often, with a function that says how far the scan is.

        With no `kernel`, it does without BPF, and doubts what it then cannot read.
        """
        self._supervisor = supervisor
        self._process = process
        self._blocks = blocks
        self._started = time.monotonic()
        self._hashes = PageHashes()
        self._step = "finding its pages"
        self._checkpoint: Checkpoint = lambda: progress(lambda: self._step)
        self._threads: ThreadReader
        self._held: HeldRoots
        if kernel:
            self._threads = KernelThreads(kernel, process)
            self._held = KernelRoots(KernelMemory(kernel.programs), process, self._checkpoint)
        else:
            self._threads = StoppedThreads(supervisor, process, self._checkpoint)
            self._held = QueueSizes(process, self._checkpoint)
        self._doubts: set[Caveat] = set()
        self._unreadable: set[int] = set()
        self._snapshotter = Snapshotter(
            self._threads, supervisor, process, self._held, self._unreadable
        )
        self._mappings: list[Mapping] = []
        self._objects = loaded_objects(process)

    def scan_gently(self) -> Scanned:
        """Scans a running process, and pauses no thread for over 10 ms."""
        now = time.monotonic_ns()
        if snapshot := self._snapshotter.take(self._touched_pages):
            return self._result(self._read(snapshot.memory, snapshot.threads, now))
        variables, now = self._copy_globals(), time.monotonic_ns()
        watch = ThreadWatch(self._threads, self._process)
        threads = list(watch.roots.values())
        return self._result(self._read(self._live_memory(), threads, now, (), watch, variables))

    def scan_paused(self) -> Scanned:
        """A thread that must not be stopped has to sleep through it."""
        for _ in range(_PAUSE_ATTEMPTS):
            watch = ThreadWatch(self._threads, self._process)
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

    def scan_held(self, held: Sequence[HeldThread], dead: Sequence[Span] = ()) -> Scanned:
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

    def _copy_globals(self) -> Memory:
        spans, mappings = variable_spans(self._objects), read_mappings(self._process)
        edges = np.array([(each.start, each.end - 1) for each in mappings], np.uint64)
        is_near = inside(edges.reshape(-1), spans).reshape(-1, 2).any(axis=1)
        pages = touched_pages(self._process, list(itertools.compress(mappings, is_near)))
        pages = pages[inside(pages, spans)][:_MAX_PAGES_OF_GLOBALS]
        return CopiedMemory(pages, LiveMemory(self._process, pages).first_words(pages, PAGE_WORDS))

    def _live_memory(self) -> LiveMemory:
        return LiveMemory(self._process, self._touched_pages(), self._checkpoint, self._unreadable)

    def _touched_pages(self) -> Words:
        self._mappings = read_mappings(self._process)
        return touched_pages(self._process, self._mappings, self._checkpoint)

    def _read(
        self,
        memory: Memory,
        threads: Sequence[ThreadState],
        before: int,
        dead: Sequence[Span] = (),
        watch: ThreadWatch | None = None,
        variables: Memory | None = None,
    ) -> _Reading:
        """Makes the first pass over the memory.

        `watch` is for a process that may be running. `variables` is an earlier copy of its globals.
        """

        def observe(pages: Words, rows: Words, _: Pointers) -> None:
            if pages[0] == memory.pages[0]:
                self._hashes.end_pass(keep=False)
            share = memory.pages.searchsorted(pages[-1]) / len(memory.pages)
            self._step = f"{share:.0%} of {format_size(len(memory.pages) * PAGE)}"
            if watch:
                self._hashes.note(pages, rows)

        image = ProcessImage(self._mappings, memory, threads, self._objects)
        self._step = "listing its blocks"
        links = self._blocks.link(image, before, self._checkpoint, observe)
        self._hashes.end_pass()
        if watch:
            self._held.read_first()
        if has_run := bool(watch and watch.have_run()):
            self._step = "walking its heap"
            links = links.after_second_walk(self._blocks.walk(image))
        self._step = "following pointers"
        links.take_roots(dead)
        earlier = links.roots_in(variables if has_run else None)
        return _Reading(image, links, links.drop_stale_roots(image), has_run, earlier)

    def _result(self, reading: _Reading, pause: float = 0) -> Scanned:
        image, links = reading.image, reading.links
        held_by, has_weak = find_roots(
            links, image.threads, self._held.take, functools.partial(self._search_further, reading)
        )
        self._checkpoint()
        # These only name holders. The head of a list may have moved on to a block that is too new.
        addresses, targets = reading.earlier_roots
        links.graph.add_roots(addresses[held_by[targets] > 0], targets[held_by[targets] > 0])
        # The rings of an io_uring keep the user data of requests that have ended.
        has_rings = any(each.is_io_uring for each in self._mappings)
        kinds = list(CaveatKind)
        scan = Scan(
            len(image.memory.pages) * PAGE,
            time.monotonic() - self._started,
            max(pause, self._snapshotter.longest_pause, self._threads.longest_pause),
            is_exact=not reading.has_run,
            is_lower_bound=has_weak or has_rings or not links.is_complete,
            doubts=tuple(
                sorted(self._doubts, key=lambda each: (kinds.index(each.kind), each.name))
            ),
        )
        return Scanned(image, links, held_by, scan)

    def _search_further(self, reading: _Reading, unreached: Unreached) -> None:
        """Searches the slow places, for as long as a block has no pointer.

        What it cannot read becomes a doubt.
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
        unread = self._held.unread | self._threads.unread | protected.unread | files.unread
        self._doubts = self._doubts | unread if unreached.count_lost() else set()

    def _confirm(self, reading: _Reading, unreached: Unreached) -> None:
        self._step = f"making sure of {counted(unreached.count_lost(), 'block')} with no pointer"
        may_be_free = self._blocks.may_be_free(reading.image, unreached.extents)
        unreached.keep_walked(np.flatnonzero(may_be_free), Place.CHANGING)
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
            self._doubts.add(Caveat(CaveatKind.POINTERS_MOVE))
        self._held.read_all(self._mappings)
        # A block that has been freed since was reachable, and so was all that it pointed to.
        nodes = reading.links.nodes
        is_held = self._blocks.still_held(reading.image, nodes, unreached.chosen & nodes.is_judged)
        freed = np.flatnonzero(unreached.is_judged)[~is_held]
        unreached.graph.keep(freed.astype(np.int32), Place.CHANGING)

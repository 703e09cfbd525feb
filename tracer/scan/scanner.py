"""Scans a process for pointers to its blocks, as gently as its size and activity allow."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tracer.capture.heap import Scan
from tracer.kernel.memory import KernelMemory
from tracer.kernel.pages import touched_pages
from tracer.kernel.tracing import Kernel
from tracer.scan.chunks import NO_CHUNKS, Chunks, walk_chunks
from tracer.scan.file_roots import FileRoots
from tracer.scan.first_pass import Links, link_blocks
from tracer.scan.graph import Roots
from tracer.scan.kernel_roots import KernelRoots
from tracer.scan.moving import Confirmation, PageHashes
from tracer.scan.nodes import Recorded
from tracer.scan.protected_pages import ProtectedPages
from tracer.scan.roots import Place, RootNames, dead_stack_spans
from tracer.scan.snapshot import Camera
from tracer.scan.suspects import Suspects
from tracer.scan.threads import ThreadRoots, ThreadWatch, stopped_thread
from tracer.supervisor.client import Supervisor
from tracer.supervisor.session import TooSlow
from tracer.supervisor.thread import HeldThread
from tracer.target.loader import LoadedObject, loaded_objects
from tracer.target.mappings import Mapping, read_mappings
from tracer.target.memory import (
    PAGE,
    Checkpoint,
    Flags,
    LiveMemory,
    Memory,
    Span,
    Words,
    inside,
)
from tracer.target.process import Process
from tracer.units import counted, format_size

_PAUSE_ATTEMPTS = 5


class BlockSource(Protocol):
    may_miss_frees: bool

    def read(self, before: int, checkpoint: Checkpoint) -> tuple[Words, Words, Flags]:
        """The blocks made before that time and still held, in order.

        Their addresses, their sizes, and whether each is from glibc's allocator.
        """

    def still_held(self, chosen: Flags) -> Flags:
        """Which of those that `read` gave have not been freed since."""


@dataclass(frozen=True)
class Reachability:
    """The arrays go with the blocks that the source gave."""

    scan: Scan
    # The address of a root that leads to each block, or 0.
    held_by: Words
    indirect: Flags
    # Those that the allocator has back, though no free of them was seen.
    freed: Flags
    describe_root: Callable[[int], str]

    @property
    def unreached(self) -> Flags:
        """They are lost, unless the scan has doubts."""
        result: Flags = self.held_by == 0
        return result


@dataclass(frozen=True)
class _Reading:
    """What the first pass found, with the stale roots taken out."""

    memory: Memory
    threads: Sequence[ThreadRoots]
    recorded: Recorded
    links: Links
    below_stacks: Roots
    # Whether the process ran during the pass.
    has_run: bool


class ScanFailed(Exception):
    """Its text completes "Not scanned, because ..."."""


class Scanner:
    def __init__(
        self,
        kernel: Kernel,
        supervisor: Supervisor,
        process: Process,
        source: BlockSource,
        glibc: LoadedObject | None,
        progress: Callable[[Callable[[], str]], None],
    ) -> None:
        """`progress` is called often, with a function that says how far the scan is."""
        self._kernel = kernel
        self._supervisor = supervisor
        self._process = process
        self._source = source
        self._glibc = glibc
        self._started = time.monotonic()
        self._hashes = PageHashes()
        self._step = "finding its pages"
        self._checkpoint: Checkpoint = lambda: progress(lambda: self._step)
        self._held = KernelRoots(KernelMemory(kernel.programs), process, self._checkpoint)
        self._unreadable: set[int] = set()
        self._camera = Camera(kernel, supervisor, process, self._held, self._unreadable)
        self._mappings: list[Mapping] = []

    def scan_gently(self) -> Reachability:
        """No thread is paused for over 10 ms."""
        now = time.monotonic_ns()
        if snapshot := self._camera.take(self._touched_pages):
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
                        raise ScanFailed("a thread woke from I/O during the pause; try again")
            except PermissionError:
                raise ScanFailed("a debugger is attached, so it cannot be paused") from None
            except TooSlow:
                raise ScanFailed("one of its threads did not stay stopped") from None
            return self._result(reading, self._supervisor.pause_seconds)
        raise ScanFailed("it starts or wakes threads faster than they can be paused")

    def scan_held(self, held: Sequence[HeldThread], dead: Sequence[Span] = ()) -> Reachability:
        """With every thread stopped. The registers of a thread whose stack is `dead` are too."""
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

    def _walk(self, memory: Memory, threads: Sequence[ThreadRoots]) -> Chunks:
        self._step = "walking its heap"
        pointers = [each.thread_pointer for each in threads]
        return (
            walk_chunks(memory, self._mappings, self._glibc, pointers) if self._glibc else NO_CHUNKS
        )

    def _read(
        self,
        memory: Memory,
        threads: Sequence[ThreadRoots],
        before: int,
        dead: Sequence[Span] = (),
        watch: ThreadWatch | None = None,
    ) -> _Reading:
        """`watch` is for a process that may be running."""

        def observe(pages: Words, rows: Words) -> None:
            if pages[0] == memory.pages[0]:
                self._hashes.end_pass(keep=False)
            share = memory.pages.searchsorted(pages[-1]) / len(memory.pages)
            self._step = f"{share:.0%} of {format_size(len(memory.pages) * PAGE)}"
            if watch:
                self._hashes.note(pages, rows)

        self._step = "listing its blocks"
        starts, sizes, from_glibc = self._source.read(before, self._checkpoint)
        chunks, freed = self._walk(memory, threads), np.zeros(len(starts), bool)
        if self._source.may_miss_frees and self._glibc:
            freed[from_glibc] = chunks.have_freed(memory, starts[from_glibc], sizes[from_glibc])
        recorded = Recorded(starts, sizes, from_glibc, freed)
        links = link_blocks(memory, recorded, chunks, observe)
        self._hashes.end_pass()
        if watch:
            self._held.read_first()
        if has_run := bool(watch and watch.have_run()):
            links = links.after_second_walk(self._walk(memory, threads))
        self._step = "following pointers"
        links.take_roots(links.chunks.stale)
        links.take_roots(dead)
        below_stacks = links.take_roots(dead_stack_spans(memory, self._mappings, threads))
        return _Reading(memory, threads, recorded, links, below_stacks, has_run)

    def _result(self, reading: _Reading, pause: float = 0) -> Reachability:
        links, nodes = reading.links, reading.links.nodes
        reached, unread, is_lower_bound = links.graph.reach(), set[str](), False
        if not reached[nodes.is_recorded].all():
            suspects = Suspects(links, reached, self._held)
            suspects.keep_by_registers(np.concatenate([each.values for each in reading.threads]))
            without_weak = suspects.count_lost()
            suspects.graph.add_among(links.weak, suspects.chosen, reached)
            is_lower_bound = suspects.count_lost() < without_weak
            unread = self._search_further(reading, suspects)
            reached[suspects.chosen] = suspects.graph.reach()

        held_by = np.full(len(nodes.is_node), Place.REGISTER, np.uint64)
        indirect = np.zeros(len(nodes.is_node), bool)
        held_by[nodes.is_node] = reached[nodes.is_recorded]
        self._checkpoint()
        indirect[nodes.is_node] = links.graph.indirectly_lost(reached == 0)[nodes.is_recorded]
        # The rings of an io_uring keep the user data of requests that have ended.
        is_lower_bound |= any(each.is_io_uring for each in self._mappings)
        is_lower_bound |= not (reading.recorded.from_glibc.all() and links.chunks.is_complete)
        scan = Scan(
            len(reading.memory.pages) * PAGE,
            time.monotonic() - self._started,
            max(pause, self._camera.longest_pause),
            is_exact=not reading.has_run,
            is_lower_bound=is_lower_bound,
            doubts=tuple(f"{each} could not be read" for each in sorted(unread)),
        )
        names = RootNames(loaded_objects(self._process), self._mappings, reading.threads)
        return Reachability(scan, held_by, indirect, reading.recorded.freed, names.describe)

    def _search_further(self, reading: _Reading, suspects: Suspects) -> set[str]:
        """In the slow places, for as long as a block has no pointer. Returns what was not read."""
        protected = ProtectedPages(self._supervisor, self._process, self._checkpoint)
        files = FileRoots(self._process, self._checkpoint)
        if suspects.count_lost():
            self._held.read_all(self._mappings)
        if reading.has_run and suspects.count_lost():
            self._confirm(reading, suspects)
        self._step = "reading its protected pages and its files"
        for batches in (
            protected.batches(self._unreadable),
            files.mapped(self._mappings, reading.memory.pages),
        ):
            for pages, rows in batches if suspects.count_lost() else ():
                suspects.add_pages(pages, rows)
        for place, content in files.unnamed() if suspects.count_lost() else ():
            suspects.keep_by(place, content)
        unread = self._held.unread | protected.unread | files.unread
        return unread if suspects.count_lost() else set()

    def _confirm(self, reading: _Reading, suspects: Suspects) -> None:
        self._step = f"making sure of {counted(suspects.count_lost(), 'block')} with no pointer"
        confirmation = Confirmation(
            self._process,
            reading.memory,
            self._camera,
            suspects,
            self._hashes,
            reading.below_stacks,
            self._checkpoint,
        )
        if not confirmation.run(reading.threads):
            raise ScanFailed("its threads move pointers about too fast to be sure; try --pause")
        self._held.read_all(self._mappings)
        # A block that has been freed since was reachable, and so was all that it pointed to.
        nodes = reading.links.nodes
        chosen = nodes.is_node.copy()
        chosen[nodes.is_node] = suspects.chosen[nodes.is_recorded]
        freed = np.flatnonzero(suspects.is_recorded)[~self._source.still_held(chosen)]
        suspects.graph.keep(freed.astype(np.int32), Place.REGISTER)

"""Scans a process for pointers to its blocks, as gently as its size and activity allow."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tracer.capture.heap import Scan
from tracer.kernel.memory import KernelMemory
from tracer.kernel.pages import PageMap, touched_pages
from tracer.kernel.tracing import Kernel
from tracer.scan.chunks import NO_CHUNKS, Chunks, walk_chunks
from tracer.scan.file_roots import FileRoots
from tracer.scan.graph import Graph, TooManyPointers, renumbered
from tracer.scan.kernel_roots import KernelRoots
from tracer.scan.moving import Confirmation, PageHashes
from tracer.scan.nodes import Nodes
from tracer.scan.roots import Place, RootNames, dead_stack_spans
from tracer.scan.snapshot import Camera
from tracer.scan.suspects import Suspects
from tracer.scan.threads import ThreadRoots, ThreadWatch, stopped_thread
from tracer.supervisor.client import Supervisor
from tracer.supervisor.session import TooSlow
from tracer.supervisor.thread import HeldThread
from tracer.target.loader import LoadedObject, loaded_objects
from tracer.target.mappings import read_mappings
from tracer.target.memory import (
    PAGE,
    PAGE_WORDS,
    Checkpoint,
    Flags,
    LiveMemory,
    Memory,
    Span,
    Words,
    batch_slices,
    index_in,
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
        self._unread: set[str] = set()
        # Whether only weak pointers keep some blocks.
        self._may_be_chance = False

    def scan_gently(self) -> Reachability:
        """No thread is paused for over 10 ms."""
        camera = Camera(self._kernel, self._supervisor, self._process, self._held, self._unreadable)
        now = time.monotonic_ns()
        if snapshot := camera.take(self._touched_pages):
            self._read(snapshot.memory, snapshot.threads, now)
            self._drop_stale_roots(snapshot.memory, snapshot.threads)
            return self._result(snapshot.threads, lambda: camera.longest_pause)

        watch = ThreadWatch(self._kernel, self._process)
        threads, memory = list(watch.roots.values()), self._live_memory()
        self._read(memory, threads, now, hashed=True)
        self._held.read_first()
        if has_run := bool(watch.have_run()):
            self._walk_again(memory, threads)
        self._drop_stale_roots(memory, threads)

        def confirm(suspects: Suspects, suspected: Flags) -> None:
            self._confirm(suspects, suspected, memory, camera, threads)

        return self._result(threads, lambda: camera.longest_pause, confirm if has_run else None)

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
                    self._read_now(threads)
                    self._held.read_all(self._mappings)
                    if watch.have_run() - tids:
                        raise ScanFailed("a thread woke from I/O during the pause; try again")
            except PermissionError:
                raise ScanFailed("a debugger is attached, so it cannot be paused") from None
            except TooSlow:
                raise ScanFailed("one of its threads did not stay stopped") from None
            return self._result(threads, lambda: self._supervisor.pause_seconds)
        raise ScanFailed("it starts or wakes threads faster than they can be paused")

    def scan_held(self, held: Sequence[HeldThread], dead: Sequence[Span] = ()) -> Reachability:
        """With every thread stopped. The registers of a thread whose stack is `dead` are too."""
        threads = list(map(stopped_thread, held))
        is_dead = inside(np.array([thread.sp for thread in threads], np.uint64), dead)
        threads = [
            replace(t, values=t.values[:0]) if d else t
            for t, d in zip(threads, is_dead, strict=True)
        ]
        self._read_now(threads, dead)
        return self._result(threads, lambda: 0)

    def _read_now(self, threads: Sequence[ThreadRoots], dead: Sequence[Span] = ()) -> None:
        self._read(memory := self._live_memory(), threads, time.monotonic_ns())
        self._drop_stale_roots(memory, threads, dead)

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
        self, memory: Memory, threads: Sequence[ThreadRoots], before: int, *, hashed: bool = False
    ) -> None:
        self._step = "listing its blocks"
        starts, sizes, from_glibc = self._source.read(before, self._checkpoint)
        self._chunks = chunks = self._walk(memory, threads)
        self._freed = np.zeros(len(starts), bool)
        if self._source.may_miss_frees and self._glibc:
            self._freed[from_glibc] = chunks.have_freed(
                memory, starts[from_glibc], sizes[from_glibc]
            )
        self._nodes = nodes = Nodes.of(starts, sizes, from_glibc, self._freed, chunks)
        self._graph, self._weak = Graph(len(nodes.extents)), Graph(len(nodes.extents))
        self._pages, self._is_all_glibc = memory.pages, bool(from_glibc.all())
        if not nodes.is_node.any():
            return
        total = format_size(len(memory.pages) * PAGE)
        try:
            for pages, rows in memory.batches():
                done = memory.pages.searchsorted(pages[-1])
                self._step = f"{100 * done // len(memory.pages)}% of {total}"
                if (found := nodes.extents.pointers_in(pages, rows)).is_weak.any():
                    self._weak.add(*found.where(found.is_weak).columns)
                    found = found.where(~found.is_weak)
                self._graph.add(*found.columns)
                if hashed:
                    self._hashes.note(pages, rows)
        except TooManyPointers:
            raise ScanFailed("it holds over 300 million pointers") from None
        self._hashes.end_pass()

    def _walk_again(self, memory: Memory, threads: Sequence[ThreadRoots]) -> None:
        """Only what is free after the pass held nothing live. A chunk that changed was not lost."""
        self._chunks = chunks = self._walk(memory, threads)
        others = np.flatnonzero(~self._nodes.is_recorded).astype(np.int32)
        index, is_same = index_in(chunks.starts, self._nodes.extents.starts[others])
        is_same[is_same] = (
            chunks.sizes[index[is_same]] == self._nodes.extents.usable[others[is_same]]
        )
        self._graph.keep(others[~is_same], Place.REGISTER)

    def _drop_stale_roots(
        self, memory: Memory, threads: Sequence[ThreadRoots], dead: Sequence[Span] = ()
    ) -> None:
        self._step = "following pointers"
        spans, below = dead_stack_spans(memory, self._mappings, threads), []
        for graph in (self._graph, self._weak):
            graph.take_roots(self._chunks.stale)
            graph.take_roots(dead)
            below.append(graph.take_roots(spans))
        self._below_stacks = tuple(map(np.concatenate, zip(*below, strict=True)))

    def _confirm(
        self,
        suspects: Suspects,
        suspected: Flags,
        memory: LiveMemory,
        camera: Camera,
        threads: Sequence[ThreadRoots],
    ) -> None:
        addresses, targets = self._below_stacks
        below = addresses[suspected[targets]], renumbered(suspected)[targets[suspected[targets]]]
        self._step = f"making sure of {counted(suspects.count_lost(), 'block')} with no pointer"
        confirmation = Confirmation(
            self._process, memory, camera, suspects, self._hashes, below, self._checkpoint
        )
        if not confirmation.run(threads):
            raise ScanFailed("its threads move pointers about too fast to be sure; try --pause")
        self._held.read_all(self._mappings)
        # A block that has been freed since was reachable, and so was all that it pointed to.
        chosen = self._nodes.is_node.copy()
        chosen[self._nodes.is_node] = suspected[self._nodes.is_recorded]
        freed = np.flatnonzero(suspects.is_recorded)[~self._source.still_held(chosen)]
        suspects.graph.keep(freed.astype(np.int32), Place.REGISTER)

    def _search_files(self, suspects: Suspects) -> None:
        self._step = "reading the files that it maps"
        files = FileRoots(self._process, self._checkpoint)
        for pages, rows in files.mapped(self._mappings, self._pages):
            suspects.add_pages(pages, rows)
        for place, content in files.unnamed():
            suspects.keep_by(place, content)
        self._unread |= files.unread

    def _search_protected_pages(self, suspects: Suspects) -> None:
        """Some kernels let only a ptracer read them."""
        with PageMap(self._process) as pagemap:
            pages, missed = np.array(pagemap.have_content(self._unreadable), np.uint64), []
        for batch in (pages[part] for part in batch_slices(pages)):
            self._checkpoint()
            contents = [b""] * len(batch)
            with contextlib.suppress(PermissionError):
                contents = self._supervisor.read_pages(self._process, batch.tolist())
            missed += batch[[not each for each in contents]].tolist()
            rows = np.frombuffer(b"".join(each or bytes(PAGE) for each in contents), np.uint64)
            suspects.add_pages(batch, rows.reshape(-1, PAGE_WORDS))
        if missed:
            size = format_size(len(set(missed)) * PAGE)
            self._unread.add(f"{size} of its memory, from {missed[0]:#x},")

    def _reach(
        self, threads: Sequence[ThreadRoots], confirm: Callable[[Suspects, Flags], None] | None
    ) -> Words:
        """What is slow to search is searched only for blocks that nothing else leads to."""
        held_by, nodes = self._graph.reach(), self._nodes
        suspected = held_by == 0
        if not suspected[nodes.is_recorded].any():
            return held_by
        suspects = Suspects(
            nodes.extents.where(suspected),
            nodes.is_recorded[suspected],
            self._graph.among(suspected),
            self._held,
        )
        suspects.keep_by_registers(np.concatenate([thread.values for thread in threads]))
        surely_lost = suspects.count_lost()
        suspects.graph.add_among(self._weak, suspected, held_by)
        self._may_be_chance = suspects.count_lost() < surely_lost
        if suspects.count_lost():
            self._held.read_all(self._mappings)
        if confirm and suspects.count_lost():
            confirm(suspects, suspected)
        for search in (self._search_protected_pages, self._search_files):
            if suspects.count_lost():
                search(suspects)
        if suspects.count_lost():
            self._unread |= self._held.unread
        else:
            self._unread.clear()
        held_by[suspected] = suspects.graph.reach()
        return held_by

    def _result(
        self,
        threads: Sequence[ThreadRoots],
        longest_pause: Callable[[], float],
        confirm: Callable[[Suspects, Flags], None] | None = None,
    ) -> Reachability:
        """`confirm` is for a process that ran during the pass."""
        nodes, reached = self._nodes, self._reach(threads, confirm)
        held_by = np.full(len(nodes.is_node), Place.REGISTER, np.uint64)
        indirect = np.zeros(len(nodes.is_node), bool)
        held_by[nodes.is_node] = reached[nodes.is_recorded]
        self._checkpoint()
        indirect[nodes.is_node] = self._graph.indirectly_lost(reached == 0)[nodes.is_recorded]
        names = RootNames(loaded_objects(self._process), self._mappings, threads)
        # The rings of an io_uring keep the user data of requests that have ended.
        may_be_stale = self._may_be_chance or any(each.is_io_uring for each in self._mappings)
        scan = Scan(
            len(self._pages) * PAGE,
            time.monotonic() - self._started,
            longest_pause(),
            is_exact=not confirm,
            is_lower_bound=may_be_stale or not (self._is_all_glibc and self._chunks.is_complete),
            doubts=tuple(f"{each} could not be read" for each in sorted(self._unread)),
        )
        return Reachability(scan, held_by, indirect, self._freed, names.describe)

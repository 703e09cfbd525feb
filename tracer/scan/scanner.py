"""Scans a process for pointers to its blocks, as gently as its size and activity allow."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from tracer.capture.heap import Scan
from tracer.kernel.pages import touched_pages
from tracer.kernel.tracing import Kernel
from tracer.scan.glibc import FreeChunks, usable_sizes
from tracer.scan.graph import Extents, Flags, Graph, TooManyPointers, renumbered
from tracer.scan.moving import Confirmation, PageHashes
from tracer.scan.roots import (
    IN_KERNEL,
    IN_REGISTER,
    RootNames,
    dead_stack_spans,
    kernel_held_values,
)
from tracer.scan.snapshot import Camera
from tracer.scan.threads import ThreadRoots, ThreadWatch, stopped_thread
from tracer.supervisor.client import Supervisor
from tracer.supervisor.session import TooSlow
from tracer.supervisor.thread import HeldThread
from tracer.target.loader import LoadedObject, loaded_objects
from tracer.target.mappings import read_mappings
from tracer.target.memory import PAGE, Checkpoint, LiveMemory, Memory, Span, Words, inside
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
    def lost(self) -> Flags:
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

    def scan_gently(self) -> Reachability:
        """No thread is paused for over 10 ms."""
        camera = Camera(self._kernel, self._supervisor, self._process)
        now = time.monotonic_ns()
        if snapshot := camera.take(self._touched_pages):
            self._read(snapshot.memory, snapshot.threads, now)
            return self._result(snapshot.threads, camera.longest_pause, is_exact=True)

        watch = ThreadWatch(self._kernel, self._process)
        threads = list(watch.roots.values())
        self._read(self._live_memory(), threads, now, hashed=True)
        is_exact = not watch.have_run()
        if not is_exact and not self._held_by.all():
            self._confirm(camera, threads)
        return self._result(threads, camera.longest_pause, is_exact=is_exact)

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
                    if watch.have_run() - tids:
                        raise ScanFailed("a thread woke from I/O during the pause; try again")
            except PermissionError:
                raise ScanFailed("a debugger is attached, so it cannot be paused") from None
            except TooSlow:
                raise ScanFailed("one of its threads did not stay stopped") from None
            return self._result(threads, self._supervisor.pause_seconds, is_exact=True)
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
        return self._result(threads, 0, is_exact=True)

    @functools.cached_property
    def _held_by(self) -> Words:
        """Worked out when it is first needed, which is after any pause."""
        return self._graph.reach()

    def _read_now(self, threads: Sequence[ThreadRoots], dead: Sequence[Span] = ()) -> None:
        self._read(self._live_memory(), threads, time.monotonic_ns(), dead)

    def _live_memory(self) -> LiveMemory:
        return LiveMemory(self._process, self._touched_pages(), self._checkpoint)

    def _touched_pages(self) -> Words:
        self._mappings = read_mappings(self._process)
        return touched_pages(self._process, self._mappings, self._checkpoint)

    def _read(
        self,
        memory: Memory,
        threads: Sequence[ThreadRoots],
        before: int,
        dead: Sequence[Span] = (),
        *,
        hashed: bool = False,
    ) -> None:
        self._step = "listing its blocks"
        starts, sizes, from_glibc = self._source.read(before, self._checkpoint)
        usable = np.where(from_glibc, usable_sizes(sizes), sizes)
        # A pool's arena holds other blocks. It is left out, so it counts as a root and as kept.
        self._is_plain = np.append(starts[:-1] + sizes[:-1] <= starts[1:], True)[: len(starts)]
        self._extents = Extents(starts, np.maximum(sizes, 1), usable).where(self._is_plain)
        self._freed = np.zeros(len(starts), bool)
        self._graph = graph = Graph(len(self._extents))
        self._scanned_bytes = len(memory.pages) * PAGE
        self._is_lower_bound = not from_glibc.all() or not self._glibc
        if not len(self._extents):
            return
        done, total = 0, format_size(self._scanned_bytes)
        try:
            for pages, rows in memory.batches():
                done += len(pages)
                self._step = f"{100 * done // len(memory.pages)}% of {total}"
                graph.add(*self._extents.pointers_in(pages, rows))
                if hashed:
                    self._hashes.note(pages, rows)
        except TooManyPointers:
            raise ScanFailed("it holds over 300 million pointers") from None
        self._hashes.end_pass()

        self._step, stale = "following pointers", list(dead)
        if self._glibc:
            free = FreeChunks(memory, self._glibc, threads)
            stale += free.spans
            self._is_lower_bound |= not free.is_complete
            if self._source.may_miss_frees:
                self._freed[:] = free.has_freed(starts, sizes)
        graph.take_roots(stale)
        self._below_stacks = graph.take_roots(dead_stack_spans(memory, self._mappings, threads))
        registers = np.concatenate([thread.values for thread in threads])
        for place, values in (
            (IN_REGISTER, registers),
            (IN_KERNEL, kernel_held_values(self._process)),
        ):
            targets = self._extents.targets(values)[1]
            graph.add_roots(np.full(len(targets), place, np.uint64), targets)

    def _confirm(self, camera: Camera, threads: Sequence[ThreadRoots]) -> None:
        suspected = self._held_by == 0
        graph = self._graph.among(suspected)
        suspects = self._extents.where(suspected)
        addresses, targets = self._below_stacks
        below = addresses[suspected[targets]], renumbered(suspected)[targets[suspected[targets]]]
        self._step = f"making sure of {counted(len(suspects), 'block')} with no pointer"
        confirmation = Confirmation(
            self._process, camera, suspects, graph, self._hashes, below, self._checkpoint
        )
        if not confirmation.run(threads):
            raise ScanFailed("its threads move pointers about too fast to be sure; try --pause")
        # A block that has been freed since was reachable, and so was all that it pointed to.
        chosen = self._is_plain.copy()
        chosen[self._is_plain] = suspected
        freed = np.flatnonzero(~self._source.still_held(chosen)).astype(np.int32)
        graph.add_roots(np.full(len(freed), IN_REGISTER, np.uint64), freed)
        self._held_by[suspected] = graph.reach()

    def _result(
        self, threads: Sequence[ThreadRoots], pause: float, *, is_exact: bool
    ) -> Reachability:
        held_by = np.full(len(self._is_plain), IN_REGISTER, np.uint64)
        indirect = np.zeros(len(self._is_plain), bool)
        self._checkpoint()
        held_by[self._is_plain] = self._held_by
        self._checkpoint()
        indirect[self._is_plain] = self._graph.indirectly_lost(self._held_by == 0)
        names = RootNames(loaded_objects(self._process), self._mappings, threads)
        seconds = time.monotonic() - self._started
        scan = Scan(self._scanned_bytes, seconds, pause, is_exact, bool(self._is_lower_bound))
        return Reachability(scan, held_by, indirect, self._freed, names.describe)

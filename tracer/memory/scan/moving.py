"""Confirms that blocks are lost, in a process that is too large to copy and keeps running.

One pass over such a process misses a pointer that moves from memory still ahead into memory
already read. So the pages are read again until nothing more turns up, and those that changed are
then read once more with the threads stopped, along with their registers.
"""

import time
from collections.abc import Sequence

import numpy as np

from tracer.arrays import Flags, Words, index_in, inside
from tracer.memory.reachability.graph import Roots
from tracer.memory.reachability.roots import dead_stack_spans
from tracer.memory.reachability.unreached import Unreached
from tracer.memory.scan.held_roots import HeldRoots
from tracer.memory.scan.snapshot import MAX_PAGES, Snapshot, Snapshotter
from tracer.process.image.image import ProcessImage, ThreadState
from tracer.process.image.memory import PAGE, PAGE_WORDS, Checkpoint
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process

_MAX_PASSES = 40
# Passes in a row that must find nothing new: more if they are quick, or if no pause could help.
_QUIET_PASSES, _QUIET_PASSES_IF_QUICK, _QUICK_SECONDS = 1, 16, 1.0
_QUIET_PASSES_WITH_NO_PAUSE = 16
_SNAPSHOTS = 4
_PAGES_IN_A_SNAPSHOT = MAX_PAGES // 2
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=PAGE_WORDS, dtype=np.uint64) | np.uint64(1)


class PageHashes:
    """What each page held when it was last read."""

    def __init__(self) -> None:
        self._parts: list[tuple[Words, Words]] = []
        self._pages = self._hashes = np.zeros(1, np.uint64)

    def note(self, pages: Words, rows: Words) -> Flags:
        """Returns which of them differ from the pass before."""
        hashes = np.einsum("ij,j->i", rows, _WEIGHTS)
        self._parts.append((pages, hashes))
        index = np.minimum(self._pages.searchsorted(pages), len(self._pages) - 1)
        changed: Flags = (self._pages[index] != pages) | (self._hashes[index] != hashes)
        return changed

    def end_pass(self, *, keep: bool = True) -> None:
        if keep and self._parts:
            self._pages, self._hashes = map(np.concatenate, zip(*self._parts, strict=True))
        self._parts = []


class Confirmation:
    """Rereads the pages that change, until no pointer to an unreached block can be missed."""

    def __init__(
        self,
        process: Process,
        image: ProcessImage,
        held: HeldRoots,
        snapshotter: Snapshotter,
        unreached: Unreached,
        hashes: PageHashes,
        below_stacks: Roots,
        checkpoint: Checkpoint,
    ) -> None:
        """`below_stacks` lay below a stack pointer as it was before the first pass."""
        self._below_stacks = unreached.among(below_stacks)
        self._checkpoint = checkpoint
        self._process = process
        self._image = image
        self._held = held
        self._snapshotter = snapshotter
        self._unreached = unreached
        self._graph = unreached.graph
        self._hashes = hashes
        self._hot = self._touched = np.zeros(0, np.uint64)
        self._lost = unreached.count_lost()

    def run(self) -> bool:
        """Adds what it finds to the graph. Returns False if pointers never stopped turning up."""
        quiet, started = 0, time.monotonic()
        for _ in range(_MAX_PASSES):
            self._read_changed_pages()
            quiet = 0 if self._has_news() else quiet + 1
            is_quick = time.monotonic() - started < _QUICK_SECONDS
            if not self._lost or quiet >= _QUIET_PASSES_WITH_NO_PAUSE:
                return True
            if quiet >= (_QUIET_PASSES_IF_QUICK - 1 if is_quick else _QUIET_PASSES):
                could_pause = self._read_in_pauses(self._image.threads)
                if self._has_news():
                    quiet = 0
                elif could_pause:
                    return True
        return False

    def _has_news(self) -> bool:
        before, self._lost = self._lost, self._unreached.count_lost()
        return self._lost < before

    def _read_changed_pages(self) -> None:
        pages = touched_pages(self._process, read_mappings(self._process), self._checkpoint)
        hot = [self._hot]
        for batch, rows in self._image.memory.among(pages).batches():
            if (changed := self._hashes.note(batch, rows)).any():
                hot.append(batch[changed])
                self._graph.add(*self._unreached.pointers_in_changed(batch, rows, changed).columns)
        self._hashes.end_pass()
        self._held.read_first()
        self._hot, self._touched = np.unique(np.concatenate(hot)), pages

    def _read_in_pauses(self, threads: Sequence[ThreadState]) -> bool:
        """Returns whether every page that is known to change fitted into each pause."""
        fits = len(self._hot) <= _PAGES_IN_A_SNAPSHOT
        nearby = np.concatenate([np.append(each.values, np.uint64(each.sp)) for each in threads])
        for _ in range(_SNAPSHOTS):
            # A thread that moves a pointer has the addresses of both places at hand.
            at_hand = np.unique(nearby & ~np.uint64(PAGE - 1))
            at_hand = at_hand[index_in(self._touched, at_hand)[1]]
            limit = _PAGES_IN_A_SNAPSHOT
            pages = np.union1d(self._hot[:limit], at_hand[: limit // 2])
            if not (snapshot := self._snapshotter.take(lambda: pages)):  # noqa: B023
                self._graph.add_roots(*self._below_stacks)
                return False
            nearby = self._add_snapshot(snapshot)
        return fits

    def _add_snapshot(self, snapshot: Snapshot) -> Words:
        """Returns the values in the registers, and on the top of each stack."""
        memory = self._image.memory.among(self._touched)
        dead = dead_stack_spans(
            ProcessImage(
                read_mappings(self._process), memory, snapshot.threads, self._image.objects
            )
        )
        # A stack may have grown over them, and not have changed since.
        addresses, targets = self._below_stacks
        is_live = ~inside(addresses, dead)
        self._graph.add_roots(addresses[is_live], targets[is_live])
        for batch, rows in snapshot.memory.batches():
            # A page that is as it was has been judged already, with its free chunks left out.
            if (changed := self._hashes.note(batch, rows)).any():
                found = self._unreached.pointers_in_changed(batch, rows, changed)
                self._graph.add(*found.where(~inside(found.addresses, dead)).columns)
        self._hashes.end_pass(keep=False)
        registers = np.concatenate([thread.values for thread in snapshot.threads])
        self._unreached.keep_by_registers(snapshot.threads)
        tops = b"".join(snapshot.memory.read(each.sp & ~7, 512) for each in snapshot.threads)
        stack_pointers = np.array([each.sp for each in snapshot.threads], np.uint64)
        return np.concatenate((registers, stack_pointers, np.frombuffer(tops, np.uint64)))

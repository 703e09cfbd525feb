"""Reads the account of a running process, and stops none of its threads."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.reading import AccountReading
from tracer.arrays import Words, bytes_on, inside
from tracer.capture.model.rss import MemoryKind
from tracer.memory.account import account_of, heap_spans, walk_totals
from tracer.memory.glibc.chunks import NO_CHUNKS, Chunks, walk_chunks
from tracer.memory.reachability.roots import stack_spans
from tracer.memory.regions import Region, read_regions
from tracer.memory.scan.stopped_threads import state_in_proc
from tracer.memory.scan.walked import find_glibc
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, Checkpoint, no_checkpoint
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import PageMap, touched_pages
from tracer.process.proc.process import Process
from tracer.runtimes.go.spans import find_spans
from tracer.runtimes.managed import find_managed_heap

# A heap that changes can break a walk off. One that is quick is tried again.
_ATTEMPTS, _RETRY_SECONDS, _WAIT_SECONDS = 4, 0.5, 0.02
# The share of a heap that a walk may miss and still count as whole, or still tell used from free.
_NEARLY_WHOLE, _MOSTLY_WALKED = 0.01, 0.15


def image_in_proc(process: Process, checkpoint: Checkpoint = no_checkpoint) -> ProcessImage:
    """Returns as much of a view of a process as /proc gives."""
    mappings = read_mappings(process)
    memory = LiveMemory(process, touched_pages(process, mappings, checkpoint), checkpoint)
    threads = []
    for tid in process.threads():
        with contextlib.suppress(OSError):
            threads.append(state_in_proc(tid))
    return ProcessImage(mappings, memory, threads, loaded_objects(process))


def resident_pages(process: Process, regions: Sequence[Region], touched: Words) -> Words:
    if not any(each.kind == MemoryKind.SWAP for each in regions):
        return touched
    with PageMap(process) as pagemap:
        return pagemap.resident(touched)


def read_account(process: Process, checkpoint: Checkpoint = no_checkpoint) -> AccountReading | None:
    """Returns None if the process may not be read, or exits or execs meanwhile."""
    started = time.monotonic()
    with contextlib.suppress(OSError):
        space = AddressSpace(process.live_folder())
        for _ in range(_ATTEMPTS):
            reading = _read(process, checkpoint)
            if reading.is_whole or time.monotonic() > started + _RETRY_SECONDS:
                break
            time.sleep(_WAIT_SECONDS)
        if space.is_current:
            return reading
    return None


def _read(process: Process, checkpoint: Checkpoint) -> AccountReading:
    started = time.monotonic_ns()
    image, regions = image_in_proc(process, checkpoint), read_regions(process)
    glibc, walked_at = find_glibc(image), time.monotonic_ns()
    chunks = walk_chunks(image, glibc) if glibc else NO_CHUNKS
    has_heap = bool(len(chunks.walked) or any(start for start, _ in chunks.tops))
    pages = resident_pages(process, regions, image.memory.pages)
    # An arena that is newer than the list of pages hides all the others.
    is_hidden = not glibc and any(each.name == "libc.so.6" for each in image.mappings)
    is_known = chunks.is_complete or not (has_heap or is_hidden)
    missed = 0 if is_known else _missed_share(regions, pages, chunks)
    return AccountReading(
        account_of(regions, pages, stack_spans(image), chunks, find_spans(image)),
        walked_at,
        (time.monotonic_ns() - started) / 1e9,
        missed <= _NEARLY_WHOLE,
        missed <= _MOSTLY_WALKED,
        image.memory.pages,
        chunks.starts,
        chunks.sizes,
        _pinned(chunks, pages),
        walk_totals(chunks, pages) if has_heap and missed <= _MOSTLY_WALKED else None,
        find_managed_heap(image.objects),
    )


def _missed_share(regions: Sequence[Region], pages: Words, chunks: Chunks) -> float:
    heaps = pages[inside(pages, [(e.start, e.end) for e in regions if e.kind == MemoryKind.HEAP])]
    if not len(heaps):
        return float(bool(len(chunks.walked)))
    missed = PAGE * int((~inside(heaps, heap_spans(chunks))).sum()) + chunks.missed_bytes
    return missed / max(PAGE * len(heaps), int(chunks.sizes.sum()))


def _pinned(chunks: Chunks, pages: Words) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """A heap shrinks only from its top, so each free chunk stays for the next block above it."""
    above = chunks.starts.searchsorted(chunks.free[:, 0])
    is_below = above < len(chunks.starts)
    blocks, index = np.unique(above[is_below], return_inverse=True)
    sizes = np.bincount(index, bytes_on(pages, *chunks.free[is_below].T))
    return blocks, sizes.astype(np.int64)

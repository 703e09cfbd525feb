"""Which pages a process has touched, in a time that follows their number."""

import ctypes
import fcntl
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tracer.arrays import Words
from tracer.kernel.page_tables import STEP_BYTES, populated_spans
from tracer.kernel.uapi import PageScan
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Checkpoint, no_checkpoint
from tracer.process.proc.process import Process

# The process cannot change its mappings while the kernel goes through one batch.
_BATCH_PAGES = 2**16
# In an entry of /proc/PID/pagemap. The last type of swap stands for a marker, with no page.
_PRESENT, _SWAPPED, _GUARD, _SWAP_TYPE = 1 << 63, 1 << 62, 1 << 58, 31
_PRESENT_OR_SWAPPED, _FILE_OR_SHARED = np.uint64(_PRESENT | _SWAPPED), np.uint64(1 << 61)
_PAGEMAP_SCAN, _IS_FILE, _IS_PRESENT_OR_SWAPPED, _IS_GUARD = 0xC0606610, 4, 8 | 16, 256
_SCANNED_REGIONS = 4096


class PageMap:
    """The reader of one process's /proc/PID/pagemap."""

    def __init__(self, process: Process, checkpoint: Checkpoint = no_checkpoint) -> None:
        self._folder = process.live_folder()
        self._checkpoint = checkpoint
        self._file = (self._folder / "pagemap").open("rb", buffering=0)
        self._regions = np.empty((_SCANNED_REGIONS, 3), np.uint64)

    def __enter__(self) -> PageMap:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def in_use(self, start: int, end: int, *, own: bool = False) -> Iterator[Words]:
        """Yields the pages that are in memory or in swap.

        With `own`, it leaves out those that are still a file's.
        """
        if can_scan():
            yield from self._scan(start, end, own)
        elif end - start <= STEP_BYTES:
            yield from self._read(start, end, own)
        else:
            for first, last in populated_spans(self._folder, start, end):
                yield from self._read(first, last, own)

    def _scan(self, start: int, end: int, own: bool) -> Iterator[Words]:
        request = PageScan(ctypes.sizeof(PageScan), start=start, end=end)
        request.vec, request.vec_len = self._regions.ctypes.data, _SCANNED_REGIONS
        request.max_pages, request.category_anyof_mask = _BATCH_PAGES, _IS_PRESENT_OR_SWAPPED
        unwanted = _IS_FILE * own | _IS_GUARD * can_scan(_IS_GUARD)
        request.category_inverted = request.category_mask = unwanted
        while request.start < end:
            self._checkpoint()
            count = fcntl.ioctl(self._file, _PAGEMAP_SCAN, request)
            starts, ends = self._regions[:count, :2].astype(np.int64).T
            lengths = ends - starts
            offsets = (starts - lengths.cumsum() + lengths).repeat(lengths // PAGE)
            yield (offsets + np.arange(0, lengths.sum(), PAGE)).astype(np.uint64)
            # Some kernels give a `walk_end` that lies before what they have returned.
            request.start = max(request.walk_end, ends[-1] if count else 0, request.start + PAGE)

    def _read(self, start: int, end: int, own: bool) -> Iterator[Words]:
        for first in range(start // PAGE, end // PAGE, _BATCH_PAGES):
            self._checkpoint()
            count = min(_BATCH_PAGES, end // PAGE - first)
            entries = np.frombuffer(os.pread(self._file.fileno(), count * 8, first * 8), np.uint64)
            if not entries.any():
                continue
            used = entries & _PRESENT_OR_SWAPPED != 0
            if own:
                used &= entries & _FILE_OR_SHARED == 0
            yield (np.flatnonzero(used) + first).astype(np.uint64) * np.uint64(PAGE)

    def resident(self, pages: Words) -> Words:
        """Leaves out the pages that are in swap."""
        found = [pages[:0]]
        for part in np.split(pages, np.flatnonzero(np.diff(pages // (_BATCH_PAGES * PAGE))) + 1):
            self._checkpoint()
            numbers = part // PAGE - part[:1] // PAGE
            for first in part[:1].tolist():
                size = 8 * int(numbers[-1] + 1)
                content = os.pread(self._file.fileno(), size, first // PAGE * 8).ljust(size, b"\0")
                found.append(part[np.frombuffer(content, np.uint64)[numbers] >= _PRESENT])
        return np.concatenate(found)

    def have_content(self, pages: Iterable[int]) -> list[int]:
        """Leaves out the pages that have gone since, and the guards that the kernel lists as
        swapped.
        """

        def has_content(page: int) -> bool:
            entry = int.from_bytes(os.pread(self._file.fileno(), 8, page // PAGE * 8), "little")
            is_marker = entry & _GUARD or entry & _SWAP_TYPE == _SWAP_TYPE
            return bool(entry & _PRESENT or (entry & _SWAPPED and not is_marker))

        return sorted(filter(has_content, pages))


@functools.cache
def can_scan(category: int = 0) -> bool:
    """Whether PAGEMAP_SCAN knows this category.

    From Linux 6.7 the kernel lists the pages in use. Before, it describes every address.
    """
    request = PageScan(ctypes.sizeof(PageScan), category_mask=category)
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        try:
            fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request)
        except OSError:
            return False
    return True


def touched_pages(
    process: Process, mappings: Sequence[Mapping], checkpoint: Checkpoint = no_checkpoint
) -> Words:
    """The address of each page that may hold what the process has written, in order."""
    found = [np.zeros(0, np.uint64)]
    with PageMap(process, checkpoint) as pagemap:
        for start, end, is_private in _joined(filter(_may_hold_data, mappings)):
            found += pagemap.in_use(start, end, own=is_private)
    return np.concatenate(found)


def _joined(mappings: Iterable[Mapping]) -> list[tuple[int, int, bool]]:
    spans: list[tuple[int, int, bool]] = []
    for each in mappings:
        is_next = spans and spans[-1][1:] == (each.start, each.is_private)
        spans.append((spans.pop()[0] if is_next else each.start, each.end, each.is_private))
    return spans


def _may_hold_data(mapping: Mapping) -> bool:
    """What is shared and cannot be written is better read from its file."""
    is_kernels = mapping.path.startswith(("[v", "[uprobes")) or mapping.is_io_uring
    if is_kernels or mapping.is_device:
        return False
    return mapping.is_private or "w" in mapping.permissions or not mapping.path.startswith("/")

"""The pages of a core file."""

import bisect
import io
import os

import numpy as np

from tracer.arrays import Words
from tracer.errors import MemtraceError
from tracer.process.image.memory import PAGE, Checkpoint, PagedMemory, data_spans


class CoreMemory(PagedMemory):
    """Some pages of a core, read anew on each use. Any other page reads as zeros."""

    def __init__(
        self, file: io.FileIO, segments: Words, pages: Words, checkpoint: Checkpoint
    ) -> None:
        """`segments` has rows of an address, a size and an offset in the file, in order."""
        super().__init__(pages, checkpoint)
        self._file = file
        self._segments = segments
        self._starts = np.ascontiguousarray(segments[:, 0])

    def among(self, pages: Words) -> CoreMemory:
        return CoreMemory(self._file, self._segments, pages, self._checkpoint)

    def read_into(self, pages: Words, rows: Words) -> None:
        starts, _, offsets = self._segments[self._starts.searchsorted(pages, "right") - 1].T
        places = offsets + pages - starts
        cuts = np.flatnonzero(np.diff(places) != 8 * rows.shape[1]) + 1
        for first, last in zip([0, *cuts.tolist()], [*cuts.tolist(), len(pages)], strict=True):
            if (
                os.preadv(self._file.fileno(), [rows[first:last].data], int(places[first]))
                < rows[first:last].nbytes
            ):
                raise MemtraceError("The core has changed while it was read.", "Try again.")

    def read(self, address: int, size: int) -> bytes:
        self._checkpoint()
        parts = []
        while size > 0 and (at := bisect.bisect(self._starts.data, address)):
            start, length, offset = self._segments[at - 1].tolist()
            if (count := min(size, start + length - address)) <= 0:
                break
            parts.append(os.pread(self._file.fileno(), count, offset + address - start))
            address, size = address + count, size - count
        return b"".join(parts)


def written_pages(file: io.FileIO, segments: Words, checkpoint: Checkpoint) -> CoreMemory:
    """Leaves out the pages of zeros, since gcore also writes those that were never touched."""
    found = [np.zeros(0, np.uint64)]
    for address, size, offset in segments.tolist():
        for start, end in data_spans(file.fileno(), offset, offset + size):
            first = address + max(0, start - offset) // PAGE * PAGE
            pages = np.arange(first, address + end - offset, PAGE, dtype=np.uint64)
            for batch, rows in CoreMemory(file, segments, pages, checkpoint).batches():
                found.append(batch[np.bitwise_or.reduce(rows, 1) != 0])
    return CoreMemory(file, segments, np.unique(np.concatenate(found)), checkpoint)

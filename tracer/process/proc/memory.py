"""Reading the pages that a process has touched, without touching any other."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.arrays import Words
from tracer.libc import system_call
from tracer.process.image.memory import (
    BATCH_PAGES,
    PAGE_WORDS,
    Checkpoint,
    batch_slices,
    consecutive_pages,
    no_checkpoint,
)
from tracer.process.proc.process import Process


class LiveMemory:
    """Some pages of a running process, read anew on each use."""

    def __init__(
        self,
        process: Process,
        pages: Words,
        checkpoint: Checkpoint = no_checkpoint,
        unreadable: set[int] | None = None,
    ) -> None:
        self.pages = pages
        # The pages that could not be read, and were given as zeros.
        self.unreadable = set() if unreadable is None else unreadable
        self._checkpoint = checkpoint
        self._process, self._tid = process, process.live_thread()
        self._file = Path(f"/proc/{self._tid}/mem").open("rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def batches(self) -> Iterator[tuple[Words, Words]]:
        buffer = np.empty((min(len(self.pages), BATCH_PAGES + 1), PAGE_WORDS), np.uint64)
        for part in batch_slices(self.pages):
            self._checkpoint()
            pages = self.pages[part]
            self.read_into(pages, buffer[: len(pages)])
            yield pages, buffer[: len(pages)]

    def among(self, pages: Words) -> LiveMemory:
        return LiveMemory(self._process, pages, self._checkpoint, self.unreadable)

    def run_from(self, page: int, most: int) -> Words:
        pages = self.pages[consecutive_pages(self.pages, page, most)]
        return self.first_words(pages, PAGE_WORDS).reshape(-1)

    def first_words(self, pages: Words, count: int) -> Words:
        rows = np.empty((len(pages), count), np.uint64)
        for at in range(0, len(pages), BATCH_PAGES):
            self._checkpoint()
            self.read_into(pages[at : at + BATCH_PAGES], rows[at : at + BATCH_PAGES])
        return rows

    def read_into(self, pages: Words, rows: Words) -> None:
        """As much of each page as a row holds."""
        size = 8 * rows.shape[1]
        while len(pages):
            starts = np.flatnonzero(np.append(True, np.diff(pages) != size))
            lengths = np.diff(np.append(starts, len(pages))).astype(np.uint64) * np.uint64(size)
            remote = np.column_stack((pages[starts], lengths))
            local = (ctypes.c_uint64 * 2)(rows.ctypes.data, rows.nbytes)
            spans = (ctypes.addressof(local), 1, remote.ctypes.data, len(remote))
            try:
                done = system_call(SYSTEM_CALLS["process_vm_readv"], self._tid, *spans) // size
            except ProcessLookupError:
                raise
            except OSError:
                # Only /proc reads a page that is protected against reading.
                if not (content := self.read(int(pages[0]), size)):
                    self.unreadable.add(int(pages[0]))
                rows[0], done = np.frombuffer(content or bytes(size), np.uint64), 1
            pages, rows = pages[done:], rows[done:]

    def read(self, address: int, size: int) -> bytes:
        self._checkpoint()
        try:
            return os.pread(self._file.fileno(), size, address)
        except OSError, OverflowError:
            return b""

"""Reading the pages that a process has touched, without touching any other."""

import ctypes
import os
from pathlib import Path

import numpy as np

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.arrays import Words
from tracer.libc import system_call
from tracer.process.image.memory import (
    Checkpoint,
    PagedMemory,
    no_checkpoint,
)
from tracer.process.proc.process import Process


class LiveMemory(PagedMemory):
    """Some pages of a running process, read anew on each use."""

    def __init__(
        self,
        process: Process,
        pages: Words,
        checkpoint: Checkpoint = no_checkpoint,
        unreadable: set[int] | None = None,
    ) -> None:
        super().__init__(pages, checkpoint)
        # The pages that could not be read, and were given as zeros.
        self.unreadable = set() if unreadable is None else unreadable
        self._process, self._tid = process, process.live_thread()
        self._file = Path(f"/proc/{self._tid}/mem").open("rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def among(self, pages: Words) -> LiveMemory:
        return LiveMemory(self._process, pages, self._checkpoint, self.unreadable)

    def read_into(self, pages: Words, rows: Words) -> None:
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

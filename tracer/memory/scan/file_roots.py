"""What a process has put in files that it maps or holds, and that is not in its page tables now.

It is read from the files, so the process's own memory does not grow.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tracer.arrays import Words, index_in
from tracer.binary.elf import open_regular
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.memory.reachability.roots import Place
from tracer.process.image.mappings import AIO_RING, Mapping
from tracer.process.image.memory import PAGE, PAGE_WORDS, Checkpoint, data_spans
from tracer.process.proc.mappings import mapped_file
from tracer.process.proc.process import DELETED, Process

MAX_BYTES = 4 * 2**30


class FileRoots:
    """Reads such files, to search them for pointers."""

    def __init__(self, process: Process, checkpoint: Checkpoint) -> None:
        self._process = process
        self._checkpoint = checkpoint
        self._started = time.time() - process.age
        self._room = MAX_BYTES
        self.unread: set[Caveat] = set()

    def mapped(self, mappings: Sequence[Mapping], known: Words) -> Iterator[tuple[Words, Words]]:
        """Batches of pages, as a memory gives them. Those with only `known` pages are left out."""
        folder = self._process.live_folder()
        for each in mappings:
            is_writable = "w" in each.permissions and not each.is_private
            if each.is_device and is_writable:
                self.unread.add(Caveat(CaveatKind.UNREAD_DEVICE, name=each.path))
            is_file = each.path.startswith(("/", "[anon_shmem")) and each.path != AIO_RING
            if each.is_device or not is_file:
                continue
            with self._doubting(Caveat(CaveatKind.UNREAD_MAPPING, name=each.path)):
                if not (link := mapped_file(folder, each)):
                    if is_writable:
                        raise PermissionError(each.path)
                    continue
                # A file that is older than the process cannot have its pointers.
                if is_writable or each.is_shared_memory or link.stat().st_mtime >= self._started:
                    yield from self._missing_pages(link, each, known)

    def unnamed(self) -> Iterator[tuple[Place, bytes]]:
        """A memfd or a deleted file, which only a descriptor leads to."""
        for link in (self._process.live_folder() / "fd").iterdir():
            with self._doubting(Caveat(CaveatKind.UNREAD_FILE, name=link.name)):
                is_both_ways = link.lstat().st_mode & stat.S_IRWXU == stat.S_IRWXU
                is_unnamed = is_both_ways and str(link.readlink()).endswith(DELETED)
                if is_unnamed and stat.S_ISREG((status := link.stat()).st_mode):
                    with os.fdopen(open_regular(str(link)), "rb", 0) as file:
                        for start, end in data_spans(file.fileno(), 0, status.st_size):
                            yield Place.FILE, self._read(file.fileno(), start, end)

    def _missing_pages(
        self, link: Path, mapping: Mapping, known: Words
    ) -> Iterator[tuple[Words, Words]]:
        with os.fdopen(open_regular(str(link)), "rb", 0) as file:
            for start, end in data_spans(
                file.fileno(), mapping.offset, mapping.offset + mapping.size
            ):
                first = mapping.start + start - mapping.offset
                pages = np.arange(first, first + end - start, PAGE, dtype=np.uint64)
                if not index_in(known, pages)[1].all():
                    content = self._read(file.fileno(), start, end).ljust(len(pages) * PAGE, b"\0")
                    yield pages, np.frombuffer(content, np.uint64).reshape(-1, PAGE_WORDS)

    def _read(self, file: int, start: int, end: int) -> bytes:
        self._checkpoint()
        self._room -= end - start
        if self._room < 0:
            raise OSError(errno.EFBIG, "too much")
        return os.pread(file, end - start, start)

    @contextlib.contextmanager
    def _doubting(self, doubt: Caveat) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError:
            too_much = Caveat(CaveatKind.UNREAD_LARGE_FILES, figures=(MAX_BYTES,))
            self.unread.add(too_much if self._room < 0 else doubt)

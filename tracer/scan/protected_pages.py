"""The pages that could not be read at first. Some kernels let only a ptracer read them."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from tracer.kernel.pages import PageMap
from tracer.supervisor.client import Supervisor
from tracer.target.memory import PAGE, PAGE_WORDS, Checkpoint, Words, batch_slices
from tracer.target.process import Process
from tracer.units import format_size


class ProtectedPages:
    def __init__(self, supervisor: Supervisor, process: Process, checkpoint: Checkpoint) -> None:
        self._supervisor = supervisor
        self._process = process
        self._checkpoint = checkpoint
        self._missed: set[int] = set()

    @property
    def unread(self) -> set[str]:
        size = format_size(len(self._missed) * PAGE)
        return {f"{size} of its memory, from {min(self._missed):#x},"} if self._missed else set()

    def batches(self, candidates: Iterable[int]) -> Iterator[tuple[Words, Words]]:
        with PageMap(self._process) as pagemap:
            pages = np.array(pagemap.have_content(candidates), np.uint64)
        for batch in (pages[part] for part in batch_slices(pages)):
            self._checkpoint()
            contents = [b""] * len(batch)
            with contextlib.suppress(PermissionError):
                contents = self._supervisor.read_pages(self._process, batch.tolist())
            self._missed.update(batch[[not each for each in contents]].tolist())
            rows = np.frombuffer(b"".join(each or bytes(PAGE) for each in contents), np.uint64)
            yield batch, rows.reshape(-1, PAGE_WORDS)

"""The pages that could not be read at first. Some kernels let only a ptracer read them."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from tracer.arrays import Words
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.process.image.memory import PAGE, PAGE_WORDS, Checkpoint, batch_slices
from tracer.process.proc.pages import PageMap
from tracer.process.proc.process import Process
from tracer.process.ptrace.supervisor import PtraceSupervisor


class ProtectedPages:
    """Reads such pages by other means, and keeps count of those that stay unread."""

    def __init__(
        self, supervisor: PtraceSupervisor, process: Process, checkpoint: Checkpoint
    ) -> None:
        self._supervisor = supervisor
        self._process = process
        self._checkpoint = checkpoint
        self._missed: set[int] = set()

    @property
    def unread(self) -> set[Caveat]:
        figures = (len(self._missed) * PAGE, min(self._missed, default=0))
        return {Caveat(CaveatKind.UNREAD_PAGES, figures=figures)} if self._missed else set()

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

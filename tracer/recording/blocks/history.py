"""What one address space has held over a trace. `leaks` and `rss --stacks` both keep this."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.analysis.reading import Blocks, Described, OriginSizes, Reading, Sample
from tracer.analysis.trend import Series
from tracer.arrays import Records, Span, index_in
from tracer.capture.model.heap import Resident
from tracer.capture.model.stacks import DROPPED_STACK
from tracer.process.image.memory import PAGE
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.pages import PageMap
from tracer.process.proc.process import Process
from tracer.process.proc.resident import ResidentReader
from tracer.recording.blocks.ranges import Ranges
from tracer.recording.stacks.collector import StackCollector

_FIRST_SAMPLE_SECONDS = 0.25
# The keys of the kernel's origins, in order, and the struct origin of each.
Origins = tuple[Records, Records]


class HeapHistory:
    """The samples and mappings of a process, from one exec to the next."""

    def __init__(self, process: Process, mm_id: int = 0, entered_at: int = 0) -> None:
        self.process = process
        self.mm_id = mm_id
        # The path of the program that it runs.
        self.program = ""
        # On the kernel's clock, in nanoseconds: when it was first seen, and when an exec ended it.
        self.entered_at = entered_at
        self.exec_time = 0
        self.earlier_execs = 0
        self.began_with_exec = False
        self.ranges = Ranges()
        # Memory of memtrace's own in the process.
        self.left_out: Span | None = None
        # An exec may be over before its event is read. The new program's RSS is none of this one's.
        self._space: AddressSpace | None = None
        with contextlib.suppress(OSError):
            self._space = AddressSpace(process.live_folder())
        self._samples: Series[Sample] = Series(_FIRST_SAMPLE_SECONDS)

    @property
    def before_exec(self) -> int | None:
        """Which of the process's execs ended it, from 1, if one has."""
        return self.earlier_execs + 1 if self.exec_time else None

    def end_at_exec(self, when: int) -> None:
        self.exec_time = when

    def successor(self, mm_id: int, when: int) -> HeapHistory:
        """Returns the empty history of the process's next address space."""
        following = HeapHistory(self.process, mm_id, when)
        following.program, following.earlier_execs = (
            self.program,
            self.before_exec or self.earlier_execs,
        )
        following.began_with_exec = bool(self.mm_id)
        return following

    def is_due(self, elapsed: float) -> bool:
        return self._samples.is_due(elapsed) and not self.process.has_exited

    def add_sample(self, elapsed: float, origins: Origins, other_bytes: int = 0) -> None:
        """Adds the sizes of now to the timeline.

        `other_bytes` are those of a heap that the kernel does not see, such as Go's.
        """
        self._samples.add(elapsed, self._sample(origins, other_bytes))

    def reading(
        self, started: int, elapsed: float, blocks: Blocks, names: OriginNames, other_bytes: int = 0
    ) -> Reading:
        """It ends with the sizes of now, unless there is a sample from `elapsed` already."""
        times, samples = tuple(self._samples.times), tuple(self._samples.values)
        if not times or times[-1] != elapsed:
            times, samples = (*times, elapsed), (*samples, self._sample(names.origins, other_bytes))
        keys, rows = names.origins
        own = rows["mm_id"] == self.mm_id
        made = OriginSizes(keys[own], rows["smallest"][own], rows["largest"][own])
        return Reading(
            self.process.pid,
            blocks,
            names.describe,
            times,
            samples,
            started,
            made,
            self.before_exec,
        )

    def _resident(self) -> Resident:
        resident = ResidentReader(self.process).read()
        if not self.left_out:
            return resident
        start, end = self.left_out
        with PageMap(self.process) as pagemap:
            own = PAGE * sum(map(len, pagemap.in_use(start, end + -end % PAGE, own=True)))
        return replace(resident, anonymous=max(0, resident.anonymous - own))

    def _sample(self, origins: Origins, other_bytes: int) -> Sample:
        keys, rows = origins
        own = (rows["mm_id"] == self.mm_id) & (rows["bytes"] > 0)
        mapped: Counter[int] = Counter()
        for each in self.ranges.all:
            mapped[each.origin] += each.end - each.start
        keys = np.append(keys[own], np.array(list(mapped), np.uint64))
        sizes = np.append(rows["bytes"][own], np.array(list(mapped.values()), np.int64))
        held = int(rows["bytes"][own].sum()) + other_bytes
        resident, order = None, np.argsort(keys, kind="stable")
        with contextlib.suppress(OSError):
            if not (self.exec_time or self.process.has_exited):
                resident = self._resident()
        if self._space and not self._space.is_current:
            resident = None
        return Sample(keys[order], sizes[order], held, resident)


@dataclass(frozen=True)
class OriginNames:
    """Names the origins of one copy of the kernel's table."""

    origins: Origins
    stacks: StackCollector
    # By the number that an origin has for its function. Page faults have none.
    functions: Sequence[str] = ()

    def describe(self, wanted: Records) -> Described:
        keys, rows = self.origins
        index, is_known = index_in(keys, wanted)
        known = rows[index[is_known]]
        stacks = self.stacks.named(list(map(self.stacks.raw, known["stack"].tolist())))
        names = (
            self.functions[each] if self.functions else None for each in known["function"].tolist()
        )
        found = zip(stacks, names, strict=True)
        return [next(found) if each else (DROPPED_STACK, None) for each in is_known.tolist()]

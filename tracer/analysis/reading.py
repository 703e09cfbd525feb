"""What was read of one heap at one moment, whatever recorded it. Nothing changes a reading."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracer.arrays import Flags, Records, Words
from tracer.capture.model.heap import Moment, Resident, Root, Scan
from tracer.capture.model.stacks import Stack

# The stack of each origin, and the allocator's function that it called.
Described = list[tuple[Stack, str | None]]


@dataclass(frozen=True)
class Blocks:
    """Outstanding blocks in the order of their addresses, one column a property."""

    address: Records
    size: Records
    time: Records
    origin: Records

    def __len__(self) -> int:
        return len(self.address)

    def where(self, chosen: Records) -> Blocks:
        if chosen.all():
            return self
        return Blocks(*(column[chosen] for column in vars(self).values()))


NO_BLOCKS = Blocks(*[np.zeros(0, np.uint64)] * 4)


@dataclass(frozen=True, slots=True)
class Range:
    """Addresses that one call of mmap made, with its origin and its time."""

    start: int
    end: int
    origin: int
    time: int


@dataclass(frozen=True)
class Sample:
    """What a heap held at one time during the trace."""

    # The origins that hold anything, in order, and their bytes.
    origins: Records
    sizes: Records
    heap_bytes: int
    resident: Resident | None


@dataclass(frozen=True)
class Reachability:
    """What a scan found. Each array has one element for each block that was scanned."""

    scan: Scan
    # The address of a root that leads to each block, or 0.
    held_by: Words
    indirect: Flags
    # Those that the allocator has back, though no free of them was seen.
    freed: Flags
    describe_root: Callable[[int], Root]

    @property
    def unreached(self) -> Flags:
        """Marks the blocks that no root leads to. They are lost, unless the scan has doubts."""
        result: Flags = self.held_by == 0
        return result


@dataclass(frozen=True)
class Reading:
    """The blocks of one address space, and what it has held over time."""

    pid: int
    blocks: Blocks
    # Naming is slow, so only the origins that are reported go through this.
    describe: Callable[[Records], Described]
    # Seconds into the trace, and the sample of each. The last is from the reading's own moment.
    times: tuple[float, ...]
    samples: tuple[Sample, ...]
    # As in a holder.
    before_exec: int | None = None
    reachability: Reachability | None = None

    @property
    def moments(self) -> tuple[Moment, ...]:
        series = zip(self.times, self.samples, strict=True)
        return tuple(Moment(round(t, 3), s.heap_bytes, s.resident) for t, s in series if s.resident)


@dataclass(frozen=True)
class PeakReading:
    """A heap's greatest size, and what each origin held then."""

    bytes: int
    seconds: float
    origins: Records
    sizes: Records

"""What was read of one heap at one moment, whatever recorded it. Nothing changes a reading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.arrays import Flags, Records, Words
from tracer.capture.model.account import Account, ManagedHeap, Walk
from tracer.capture.model.block_types import BlockType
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
class AccountReading:
    """A process's account at one moment, with the details that two accounts are compared by."""

    account: Account
    # On the kernel's clock, in nanoseconds; and how long it took to read, in seconds.
    time: int
    seconds: float
    # Whether nearly all of glibc's heap was walked; and whether enough was to tell used from free.
    is_whole: bool
    is_detailed: bool
    # The pages that are in memory or in swap.
    pages: Words
    # glibc's blocks in use; and those that have free memory just below them, with its bytes.
    starts: Words
    sizes: Words
    pinned: tuple[Records, Records]
    walk: Walk | None
    managed: ManagedHeap | None


@dataclass(frozen=True)
class Survey:
    """All the blocks that a scan saw, in order. Under glibc, those are all that are in use."""

    starts: Words
    # As malloc_usable_size gives them.
    sizes: Words
    # Those that are from before the trace, and those that are certainly lost.
    is_old: Flags
    is_lost: Flags
    # For a block with no pointer: the directly lost one that it hangs from, or itself. For
    # another: the block that points to it, or a negative number.
    parents: Records
    is_cycle: Flags
    # Indexes into `roots`, or -1; and into `types`.
    owners: Records
    roots: Sequence[Root]
    type_numbers: Records
    types: Sequence[BlockType]


@dataclass(frozen=True)
class OriginSizes:
    """Every origin of one address space, in order, with its smallest and its largest block."""

    origins: Records
    smallest: Records
    largest: Records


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
    # The start of the trace on the kernel's clock, in nanoseconds.
    started: int
    made: OriginSizes
    # As in a holder.
    before_exec: int | None = None
    reachability: Reachability | None = None
    survey: Survey | None = None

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

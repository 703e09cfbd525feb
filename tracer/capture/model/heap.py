"""What `leaks` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.account import AccountChange
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.caveats import Caveat
from tracer.capture.model.choice import Choice
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Stack


class Source(Choice):
    """How a holder's memory was seen: by probes, in Go's profile, as pages or by a census."""

    HEAP = enum.auto()
    MMAP = enum.auto()
    GO = enum.auto()
    FAULTS = enum.auto()
    CENSUS = enum.auto()


class Verdict(Choice):
    """The judgement of one stack or process, from the worst to the best."""

    LOST = enum.auto()
    GROWING = enum.auto()
    STEADY = enum.auto()


class RootKind(Choice):
    """Where a pointer lies that keeps blocks from being lost."""

    GLOBAL = enum.auto()
    STACK = enum.auto()
    THREAD_LOCAL = enum.auto()
    MAPPED_FILE = enum.auto()
    OTHER_MEMORY = enum.auto()
    REGISTER = enum.auto()
    EPOLL = enum.auto()
    EVENTFD = enum.auto()
    PIPE = enum.auto()
    SOCKET = enum.auto()
    IO_URING = enum.auto()
    AIO = enum.auto()
    SIGNAL = enum.auto()
    SIGNAL_STACK = enum.auto()
    FILE = enum.auto()
    CHANGING = enum.auto()


class AllocatorKind(Choice):
    """What hands out a process's blocks, or tells of them."""

    LIBRARY = enum.auto()
    POOL = enum.auto()
    GO_PROFILE = enum.auto()
    IMPORTED_PROFILE = enum.auto()


@dataclass(frozen=True)
class Root:
    """The place of a pointer from which blocks can be reached."""

    kind: RootKind
    # For a global or a mapped file. A global with no symbol has its offset in the module.
    module: str = ""
    symbol: str | None = None
    offset: int = 0
    # For a stack or a thread-local variable.
    tid: int = 0

    @property
    def name(self) -> str:
        """A short name, such as `job_queue`, `libjob.so+0x4040` or `thread 812`."""
        if self.kind == RootKind.GLOBAL:
            return self.symbol or f"{self.module}+{self.offset:#x}"
        return f"thread {self.tid}" if self.tid else self.module or f"[{self.kind}]"


@dataclass(frozen=True)
class AllocatorInfo:
    """One allocator of a process, such as `jemalloc` in the module `libjemalloc.so.2`."""

    kind: AllocatorKind
    name: str = ""
    module: str = ""
    # For Go's profile: the mean bytes between its samples.
    sample: int = 0


@dataclass(frozen=True, slots=True)
class Block:
    """One allocation that is still held."""

    address: int
    size: int
    age: float


@dataclass(frozen=True, slots=True)
class Holder:
    """The memory that one call stack of one process holds."""

    pid: int
    stack: Stack
    bytes: int
    count: int
    # The allocator's function that the innermost frame called.
    allocated_by: str | None = None
    source: Source = Source.HEAP
    # These are None where no scan was made. The indirect bytes are a part of the lost ones.
    lost_bytes: int | None = None
    lost_count: int | None = None
    indirect_bytes: int | None = None
    held_by: Root | None = None
    # These two are about all that it holds, lost or kept. A rate needs a trace that is long enough.
    is_growing: bool = False
    bytes_per_hour: int | None = None
    # For a mapping: how much of it is in memory or swap.
    resident_bytes: int | None = None
    # For a sampled figure: the standard error of `bytes`.
    error_bytes: int | None = None
    # For a Go heap, which is seen whole: how much of `bytes` came during the trace. For pages:
    # how much of `bytes` is private.
    growth_bytes: int | None = None
    blocks: tuple[Block, ...] = ()
    # If an exec freed it: which of the process's execs during the trace, from 1.
    before_exec: int | None = None
    # What would be lost but for the scan's doubts.
    unproven_bytes: int = 0
    unproven_count: int = 0
    # For a stack that has lost blocks: whether those that it keeps grow, and the rate of the loss.
    kept_grows: bool = False
    lost_per_hour: int | None = None
    # How much of what it keeps took the place of older blocks.
    replaced_bytes: int = 0
    # What is only address space, of the blocks that are large enough for mappings of their own.
    untouched_bytes: int = 0
    # The free, resident memory that lies just below its blocks.
    pinned_bytes: int = 0
    type: BlockType | None = None
    # Whether its lost blocks are parts of rings of pointers.
    is_cycle: bool = False
    # Stacks of one process share a number, other than 0, if one's blocks hang from the other's:
    # among the lost blocks, and among those that grow.
    lost_with: int = 0
    grows_with: int = 0
    # Those of its functions that the trace showed to be allocation wrappers.
    wrappers: tuple[str, ...] = ()
    # For a census: whether the blocks are from before the trace; and whether the stack is not
    # one that makes such blocks, but one that first touched as many pages.
    is_old: bool = False
    is_first_touch: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.lost_count:
            return Verdict.LOST
        return Verdict.GROWING if self.is_growing else Verdict.STEADY

    @property
    def weight(self) -> int:
        """The memory that it really takes."""
        return self.bytes if self.resident_bytes is None else self.resident_bytes

    @property
    def added_bytes(self) -> int:
        """What it has added to the process, apart from its lost blocks."""
        if self.growth_bytes is not None:
            return max(0, self.growth_bytes)
        return self.touched(self.weight - (self.lost_bytes or 0) - self.replaced_bytes)

    def touched(self, size: int) -> int:
        """Returns how much of some of its bytes is more than address space."""
        return size - size * self.untouched_bytes // max(1, self.bytes)

    @property
    def keeps_more(self) -> bool:
        """Whether the blocks that it has not lost keep growing."""
        return self.kept_grows if self.lost_count else self.is_growing


@dataclass(frozen=True)
class Scan:
    """How the search for lost blocks went in one process."""

    bytes: int
    seconds: float
    longest_pause: float
    # Whether it saw the process at one instant.
    is_exact: bool
    # Whether stale pointers, or blocks that could not be listed, may have hidden lost ones.
    is_lower_bound: bool
    # Why the blocks with no pointer are not called lost.
    doubts: tuple[Caveat, ...] = ()


@dataclass(frozen=True)
class Resident:
    """A process's memory as the kernel counts it, in bytes."""

    anonymous: int
    file: int
    shared: int
    swap: int
    # Its address space.
    mapped: int = 0

    @property
    def private(self) -> int:
        return self.anonymous + self.swap

    @property
    def rss(self) -> int:
        return self.anonymous + self.file + self.shared


@dataclass(frozen=True)
class Moment:
    """One point on a process's timeline."""

    time: float
    heap_bytes: int
    resident: Resident


@dataclass(frozen=True)
class Peak:
    """The moment when the traced blocks were largest, and which stacks held them."""

    bytes: int
    time: float
    # The stacks that held the most then.
    holders: tuple[Holder, ...]


@dataclass(frozen=True)
class HeapActivity:
    """All that one process did during the trace, whether or not it is still held."""

    pid: int
    allocators: tuple[AllocatorInfo, ...]
    # None where the figures come from a profile, and no calls were seen.
    allocations: int | None
    frees: int | None
    # An estimate of the CPU time that the probes took from the process.
    cost_seconds: float
    # Held at the end, but left out for being younger than --older.
    young_bytes: int = 0
    young_count: int = 0
    scan: Scan | None = None
    not_scanned: Caveat | None = None
    peak: Peak | None = None
    history: tuple[Moment, ...] = ()
    # Why its Go heap cannot be read.
    go_problem: Caveat | None = None
    # The processes that it started, with no -f.
    untraced_children: int = 0
    # As in a holder. A process has one activity for each exec that is listed, and one for the rest.
    before_exec: int | None = None
    # Seconds into the trace, if it exited or exec'd.
    ended_at: float | None = None
    # How many recorded blocks are lost, of stacks whose lost blocks are all young.
    young_lost_count: int = 0
    # Signs of activity that was not seen.
    unseen: tuple[Caveat, ...] = ()
    account: AccountChange | None = None


@dataclass(frozen=True)
class Suppressed:
    """What one suppression rule hid."""

    rule: str
    bytes: int
    count: int


@dataclass(frozen=True)
class HeapCapture(Capture):
    """Which stacks hold heap memory, in one or more processes."""

    command: ClassVar[str] = "leaks"
    stacks_member: ClassVar[str] = "holders"

    holders: tuple[Holder, ...]
    activity: tuple[HeapActivity, ...]
    older: float = 0
    min_size: int | None = None
    max_size: int | None = None
    # Whether the probes were taken off early, because they cost a target too much.
    overloaded: bool = False
    suppressed: tuple[Suppressed, ...] = ()
    # The mean bytes between samples, or 0 if every block was recorded.
    sample: int = 0
    # The followed children that exited with nothing lost, and have no activity.
    unlisted_children: int = 0
    # What the probes did not see: older blocks, and what came once the probes were off. The stack
    # of a census's holder is a traced one that makes blocks of the same type and size, or is empty.
    untraced: tuple[Holder, ...] = ()

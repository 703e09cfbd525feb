"""What `leaks` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.caveats import Caveat
from tracer.capture.model.choice import Choice
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Stack


class Source(Choice):
    """How a holder's memory was seen: as blocks, as mappings, in Go's profile or as pages."""

    HEAP = enum.auto()
    MMAP = enum.auto()
    GO = enum.auto()
    FAULTS = enum.auto()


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
    is_growing: bool = False
    # Only if the trace was long enough to tell.
    bytes_per_hour: int | None = None
    # For a mapping: how much of it is in memory or swap.
    resident_bytes: int | None = None
    # For a sampled figure: the standard error of `bytes`.
    error_bytes: int | None = None
    # For a Go heap, which is seen whole: how much of `bytes` came during the trace.
    growth_bytes: int | None = None
    blocks: tuple[Block, ...] = ()
    # If an exec freed it: which of the process's execs during the trace, from 1.
    before_exec: int | None = None
    # What would be lost but for the scan's doubts.
    unproven_bytes: int = 0
    unproven_count: int = 0

    @property
    def verdict(self) -> Verdict:
        if self.lost_count:
            return Verdict.LOST
        return Verdict.GROWING if self.is_growing else Verdict.STEADY

    @property
    def weight(self) -> int:
        """The memory that it really takes."""
        return self.bytes if self.resident_bytes is None else self.resident_bytes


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
    # Whether tracing was stopped early because it cost a target too much.
    overloaded: bool = False
    suppressed: tuple[Suppressed, ...] = ()
    # The mean bytes between samples, or 0 if every block was recorded.
    sample: int = 0
    # The followed children that exited with nothing lost, and have no activity.
    unlisted_children: int = 0

"""What `leaks` found."""

from dataclasses import dataclass

from tracer.capture.run import Run
from tracer.capture.stacks import Stack

SCAN_INTERRUPTED = "the scan was interrupted"


@dataclass(frozen=True, slots=True)
class Block:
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
    # "heap", "mmap", "go" or "faults".
    source: str = "heap"
    # These are None where no scan was made. The indirect bytes are a part of the lost ones.
    lost_bytes: int | None = None
    lost_count: int | None = None
    indirect_bytes: int | None = None
    held_by: str | None = None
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
    def verdict(self) -> str:
        return "lost" if self.lost_count else "growing" if self.is_growing else "steady"

    @property
    def weight(self) -> int:
        """The memory that it really takes."""
        return self.bytes if self.resident_bytes is None else self.resident_bytes


@dataclass(frozen=True)
class Scan:
    bytes: int
    seconds: float
    longest_pause: float
    # Whether it saw the process at one instant.
    is_exact: bool
    # Whether stale pointers, or blocks that could not be listed, may have hidden lost ones.
    is_lower_bound: bool
    # Why the blocks with no pointer are not called lost. Each completes "..., because ...".
    doubts: tuple[str, ...] = ()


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
    time: float
    heap_bytes: int
    resident: Resident


@dataclass(frozen=True)
class Peak:
    bytes: int
    time: float
    # The stacks that held the most then.
    holders: tuple[Holder, ...]


@dataclass(frozen=True)
class HeapActivity:
    """All that one process did during the trace, whether or not it is still held."""

    pid: int
    allocator: str
    # None where the figures come from a profile, and no calls were seen.
    allocations: int | None
    frees: int | None
    # An estimate of the CPU time that the probes took from the process.
    cost_seconds: float
    # Held at the end, but left out for being younger than --older.
    young_bytes: int = 0
    young_count: int = 0
    scan: Scan | None = None
    # Completes "Not scanned, because ...".
    not_scanned: str | None = None
    peak: Peak | None = None
    history: tuple[Moment, ...] = ()
    # Completes "The Go heap cannot be read, because ...".
    go_problem: str | None = None
    # The processes that it started, with no -f.
    untraced_children: int = 0
    # As in a holder. A process has one activity for each exec that is listed, and one for the rest.
    before_exec: int | None = None
    # Seconds into the trace, if it exited or exec'd.
    ended_at: float | None = None
    # How many recorded blocks are lost, of stacks whose lost blocks are all young.
    young_lost_count: int = 0
    # Signs of activity that was not seen. Each completes "This report is incomplete, because ...".
    unseen: tuple[str, ...] = ()


@dataclass(frozen=True)
class Suppressed:
    rule: str
    bytes: int
    count: int


@dataclass(frozen=True)
class HeapCapture:
    run: Run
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

"""What `leaks` found."""

from dataclasses import dataclass

from tracer.capture.run import Run
from tracer.capture.stacks import Stack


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
    source: str = "heap"
    blocks: tuple[Block, ...] = ()


@dataclass(frozen=True)
class HeapActivity:
    """All that one process did during the trace, whether or not it is still held."""

    pid: int
    allocator: str
    allocations: int
    frees: int
    # An estimate of the CPU time that the probes took from the process.
    cost_seconds: float
    # Held at the end, but left out for being younger than --older.
    young_bytes: int = 0
    young_count: int = 0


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

"""What `syscalls` found."""

from dataclasses import dataclass

from tracer.capture.run import Run
from tracer.capture.stacks import Stack


@dataclass(slots=True)
class Call:
    """Not frozen, since that would double the cost of each of a million."""

    # Seconds since the trace began.
    time: float
    pid: int
    tid: int
    text: str
    seconds: float = 0
    stack: Stack | None = None


@dataclass(frozen=True)
class CallTotal:
    name: str
    error: str | None
    count: int
    seconds: float


@dataclass(frozen=True)
class DoubleClose:
    # The target in whose family it happened.
    pid: int
    descriptors: tuple[int, ...]
    count: int
    first: Stack
    second: Stack


@dataclass(frozen=True)
class CallsCapture:
    run: Run
    calls: tuple[Call, ...] = ()
    # Shown as they happened, and too many to keep.
    calls_not_kept: int = 0
    totals: tuple[CallTotal, ...] = ()
    double_closes: tuple[DoubleClose, ...] = ()
    # The calls that threads were asleep in at the end.
    waiting: tuple[Call, ...] = ()

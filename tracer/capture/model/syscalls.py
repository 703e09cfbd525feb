"""What `syscalls` found."""

from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Stack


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
    """The number and the time of the calls that have one name and one error."""

    name: str
    error: str | None
    count: int
    seconds: float


@dataclass(frozen=True)
class DoubleClose:
    """Two places in a process's code that closed the same descriptor in turn."""

    # The target in whose family it happened.
    pid: int
    descriptors: tuple[int, ...]
    count: int
    first: Stack
    second: Stack


@dataclass(frozen=True)
class CallsCapture(Capture):
    """The system calls of some processes, and their totals."""

    command: ClassVar[str] = "syscalls"
    stacks_member: ClassVar[str] = "calls"

    calls: tuple[Call, ...] = ()
    # Shown as they happened, and too many to keep.
    calls_not_kept: int = 0
    totals: tuple[CallTotal, ...] = ()
    double_closes: tuple[DoubleClose, ...] = ()
    # The calls that threads were asleep in at the end.
    waiting: tuple[Call, ...] = ()

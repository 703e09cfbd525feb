"""What every capture says about the run that made it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tracer.capture.model.caveats import Caveat
from tracer.capture.model.processes import ProcessInfo


@dataclass(frozen=True)
class Dropped:
    """What the kernel could not record."""

    allocations: int = 0
    stacks: int = 0
    events: int = 0

    def __add__(self, other: Dropped) -> Dropped:
        return Dropped(
            self.allocations + other.allocations,
            self.stacks + other.stacks,
            self.events + other.events,
        )

    def __bool__(self) -> bool:
        return bool(self.allocations or self.stacks or self.events)


@dataclass(frozen=True)
class Host:
    """The machine and the version of memtrace that made a capture."""

    name: str
    kernel: str
    memtrace: str


@dataclass(frozen=True)
class Filtered:
    """How many stacks passed --focus and --ignore, and how many did not."""

    kept: int
    left_out: int


@dataclass(frozen=True)
class Run:
    """When and on what a trace ran, and what it missed."""

    # Seconds since the Unix epoch.
    started: float
    duration: float
    host: Host
    processes: tuple[ProcessInfo, ...]
    dropped: Dropped = Dropped()
    # What the reader must know to trust the report.
    notes: tuple[Caveat, ...] = ()
    filtered: Filtered | None = None
    # What the trace did not cover, beyond its drops.
    gaps: tuple[Caveat, ...] = ()

    def process(self, pid: int) -> ProcessInfo:
        return next((each for each in self.processes if each.pid == pid), ProcessInfo(pid, "?"))


@dataclass(frozen=True)
class Capture:
    """All that a report is made from. Each command has a subclass, which `kinds` lists."""

    command: ClassVar[str]
    # The member whose items each have a `stack`. Filters and the limit on a file's size cut it.
    stacks_member: ClassVar[str]

    run: Run

    @property
    def items(self) -> tuple[Any, ...]:
        return tuple(getattr(self, self.stacks_member))

    def with_items(self, items: Iterable[Any]) -> Capture:
        changes: dict[str, Any] = {self.stacks_member: tuple(items)}
        return replace(self, **changes)

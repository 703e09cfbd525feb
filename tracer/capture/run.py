"""What every capture says about the run that made it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dropped:
    """What the kernel could not record."""

    allocations: int = 0
    stacks: int = 0
    events: int = 0

    def __bool__(self) -> bool:
        return bool(self.allocations or self.stacks or self.events)


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    name: str
    executable: str | None = None
    # How it ended, if it has: "exited", "exited with status 1", "was killed by SIGSEGV".
    ending: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.pid})" if self.pid else self.name


@dataclass(frozen=True)
class Host:
    name: str
    kernel: str
    memtrace: str


@dataclass(frozen=True)
class Filtered:
    """How many stacks passed --focus and --ignore, and how many did not."""

    kept: int
    left_out: int

    def __str__(self) -> str:
        total = self.kept + self.left_out
        return f"--focus and --ignore leave out {self.left_out:,} of {total:,} stacks."


@dataclass(frozen=True)
class Run:
    # Seconds since the Unix epoch.
    started: float
    duration: float
    host: Host
    processes: tuple[ProcessInfo, ...]
    dropped: Dropped = Dropped()
    # What the reader must know to trust the report, as sentences.
    notes: tuple[str, ...] = ()
    filtered: Filtered | None = None
    # What the trace did not cover, beyond its drops. Each completes "Not checked, because ...".
    gaps: tuple[str, ...] = ()

    def process(self, pid: int) -> ProcessInfo:
        return next((each for each in self.processes if each.pid == pid), ProcessInfo(pid, "?"))

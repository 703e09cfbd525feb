"""What `forkcrash` and `spin` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.choice import Choice
from tracer.capture.model.processes import ProcessInfo
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame, Stack


class CrashKind(Choice):
    """How a process failed."""

    CRASH = enum.auto()
    HANG = enum.auto()
    SPIN = enum.auto()


class Phase(Choice):
    """How far a child had come. `atfork` is inside a fork handler."""

    ATFORK = enum.auto()
    BEFORE_EXEC = enum.auto()
    AFTER_EXEC = enum.auto()


class Access(Choice):
    """What an instruction was doing with the address that it faulted on."""

    READING = enum.auto()
    WRITING = enum.auto()
    EXECUTING = enum.auto()


class FaultPlace(Choice):
    """What lies at the address of a fault."""

    NULL_PAGE = enum.auto()
    STACK_GUARD = enum.auto()
    UNMAPPED = enum.auto()
    PAST_END_OF_FILE = enum.auto()
    NO_ACCESS = enum.auto()
    NOT_EXECUTABLE = enum.auto()
    READ_ONLY = enum.auto()


class SpinKind(Choice):
    """What a spinning thread repeats: system calls, a computation or a fault."""

    SYSCALL = enum.auto()
    CPU = enum.auto()
    FAULT = enum.auto()


class Disposition(Choice):
    """What a signal would meet in a process."""

    DEFAULT = enum.auto()
    BLOCKED = enum.auto()
    IGNORED = enum.auto()
    CAUGHT = enum.auto()


class WaitKind(Choice):
    """How one process waits for another: for its end, on a pipe, or by asking now and then."""

    CHILD = enum.auto()
    PIPE = enum.auto()
    POLLING = enum.auto()


@dataclass(frozen=True)
class Ancestry:
    """How a process came to be."""

    # The target that it descends from, and how many generations down. A target has 0.
    root: int
    generation: int
    # Which of the target's children it was, or from generation 2 on, which of its descendants.
    ordinal: int
    has_execed: bool
    # These are None if the fork happened before the trace.
    fork_stack: Stack | None = None
    parent_threads: int | None = None
    seconds_after_fork: float | None = None


@dataclass(frozen=True)
class Sender:
    """The process that sent a signal."""

    # 0 for a process that cannot be seen from memtrace's PID namespace.
    pid: int
    name: str
    uid: int


@dataclass(frozen=True)
class Fault:
    """A signal that means a crash."""

    signal: str
    code: str
    address: int | None = None
    access: Access | None = None
    place: FaultPlace | None = None
    sender: Sender | None = None


@dataclass(frozen=True)
class Crash:
    """Processes that died, hung or spun in the same way. The details are those of the first."""

    kind: CrashKind
    name: str
    count: int
    pids: tuple[int, ...]
    # The targets whose families they were in.
    roots: tuple[int, ...]
    ancestry: Ancestry
    phase: Phase
    stack: Stack
    fault: Fault | None = None
    # If a handler caught the fault: the signal that the process then died by.
    raised_again_as: str | None = None
    message: str | None = None
    # Oldest first.
    calls: tuple[str, ...] = ()
    # How many children came through the same phase, and the first call that none of them made.
    healthy_children: int = 0
    first_unusual_call: int | None = None
    # The other ends of the sockets that it used, from that call on.
    connections: tuple[str, ...] = ()


@dataclass(frozen=True)
class Waiter:
    """A process that is blocked until a spinning one ends or writes."""

    pid: int
    name: str
    kind: WaitKind
    # The system call that it sleeps in.
    call: str


@dataclass(frozen=True)
class Spin:
    """A thread that burns CPU in a loop, and what it holds up."""

    pid: int
    tid: int
    name: str
    kind: SpinKind
    cycle: tuple[str, ...]
    # Calls or faults.
    per_second: float
    cpu_share: float
    stack: Stack
    # The innermost frame that all samples share.
    shared: Frame | None
    ancestry: Ancestry
    blocked_signals: tuple[str, ...]
    sigterm: Disposition
    sigterm_is_pending: bool
    waiters: tuple[Waiter, ...]
    fault: Fault | None = None
    # Seconds into the trace.
    found_at: float = 0
    ended_at: float | None = None

    @property
    def shared_frame(self) -> int | None:
        """Its index in the stack."""
        frames = self.stack.frames
        return frames.index(self.shared) if self.shared in frames else None


@dataclass(frozen=True)
class Family:
    """A target, with the numbers of its children and descendants that were watched."""

    root: int
    children: int
    descendants: int


@dataclass(frozen=True)
class ForksCapture(Capture):
    """The descendants of some targets that died, hung or spun."""

    command: ClassVar[str] = "forkcrash"
    stacks_member: ClassVar[str] = "crashes"

    families: tuple[Family, ...]
    crashes: tuple[Crash, ...]
    spins: tuple[Spin, ...]


@dataclass(frozen=True)
class SpinsCapture(Capture):
    """The threads that used CPU time and made no progress."""

    command: ClassVar[str] = "spin"
    stacks_member: ClassVar[str] = "spins"

    spins: tuple[Spin, ...]
    # The processes that used much CPU, and were getting work done.
    busy: tuple[ProcessInfo, ...] = ()

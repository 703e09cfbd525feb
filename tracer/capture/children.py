"""What `forkcrash` and `spin` found."""

from dataclasses import dataclass

from tracer.capture.run import Run
from tracer.capture.stacks import Frame, Stack

SPIN_KINDS = ("syscall", "cpu", "fault")
SIGTERM_FATES = ("default", "blocked", "ignored", "caught")


@dataclass(frozen=True)
class Birth:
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
    # "reading", "writing" or "executing".
    access: str | None = None
    # What lies at the address, such as "null page".
    place: str | None = None
    sender: Sender | None = None


@dataclass(frozen=True)
class Crash:
    """Processes that died, hung or spun in the same way. The details are those of the first."""

    # "crash", "hang" or "spin".
    kind: str
    name: str
    count: int
    pids: tuple[int, ...]
    # The targets whose families they were in.
    roots: tuple[int, ...]
    birth: Birth
    # "atfork", "before-exec" or "after-exec".
    phase: str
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
    pid: int
    name: str
    # For example "wait4" or "read of its pipe".
    how: str


@dataclass(frozen=True)
class Spin:
    pid: int
    tid: int
    name: str
    kind: str
    cycle: tuple[str, ...]
    # Calls or faults.
    per_second: float
    cpu_share: float
    stack: Stack
    # The innermost frame that all samples share.
    shared: Frame | None
    birth: Birth
    blocked_signals: tuple[str, ...]
    # What SIGTERM would meet.
    sigterm: str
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
    root: int
    children: int
    descendants: int


@dataclass(frozen=True)
class ForksCapture:
    run: Run
    families: tuple[Family, ...]
    crashes: tuple[Crash, ...]
    spins: tuple[Spin, ...]


@dataclass(frozen=True)
class SpinsCapture:
    run: Run
    spins: tuple[Spin, ...]
    # The processes that used much CPU, and were getting work done.
    busy: tuple[str, ...] = ()

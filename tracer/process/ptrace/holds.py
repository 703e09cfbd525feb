"""Why some threads stay stopped, and until when."""

import enum
import math
from dataclasses import dataclass, field

from tracer.process.ptrace.thread import HeldThread


class Reason(enum.Enum):
    """The event at which a process is held."""

    PAUSE = enum.auto()
    FORK = enum.auto()
    EXEC = enum.auto()
    EXIT = enum.auto()


@dataclass(frozen=True)
class HoldPolicy:
    """How a process and its descendants are held: at each exec and exit, and perhaps each fork."""

    follows_forks: bool
    # A hold ends by itself when memtrace has shown no sign of working on it for this long.
    time_limit: float = math.inf


@dataclass
class Hold:
    """Some stopped threads, which run again when they are released or the time limit passes."""

    number: int
    reason: Reason
    pid: int
    tids: set[int]
    started: float
    time_limit: float
    expires: float
    # At a fork, the parent's pid; and at an exit, the status that the parent will get.
    parent: int = 0
    wait_status: int = 0
    threads: list[HeldThread] = field(default_factory=list)
    # How long it lasted, once it has ended.
    seconds: float | None = None

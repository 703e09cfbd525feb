"""What `rss` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.account import AccountChange
from tracer.capture.model.choice import Choice
from tracer.capture.model.heap import Holder, Verdict
from tracer.capture.model.run import Capture


class MemoryKind(Choice):
    """What a process uses some of its memory for, or that it is swapped out."""

    HEAP = enum.auto()
    ANONYMOUS = enum.auto()
    FILE = enum.auto()
    SHARED = enum.auto()
    STACK = enum.auto()
    SWAP = enum.auto()


@dataclass(frozen=True)
class Part:
    """One mapping, or several with one name, and its bytes at the start and now."""

    kind: MemoryKind
    name: str
    start: int
    now: int


@dataclass(frozen=True)
class Footprint:
    """One process's resident memory over time, and where it changed."""

    pid: int
    name: str
    # Seconds into the trace, and the RSS then.
    times: tuple[float, ...]
    rss: tuple[int, ...]
    # Swap counts as growth: a leak is the first thing to be swapped out.
    is_growing: bool = False
    bytes_per_hour: int | None = None
    # By kind, with no name; and the mappings that changed the most.
    kinds: tuple[Part, ...] = ()
    mappings: tuple[Part, ...] = ()
    # The pids that it had before each restart.
    earlier_pids: tuple[int, ...] = ()
    has_exited: bool = False
    # The figures end at an exec. The new program has a footprint of its own.
    has_execed: bool = False
    account: AccountChange | None = None

    @property
    def verdict(self) -> Verdict:
        return Verdict.GROWING if self.is_growing else Verdict.STEADY


@dataclass(frozen=True)
class RssCapture(Capture):
    """The resident memory of some processes over time."""

    command: ClassVar[str] = "rss"
    stacks_member: ClassVar[str] = "holders"

    footprints: tuple[Footprint, ...]
    # With --stacks: who first touched the pages that are still in memory.
    holders: tuple[Holder, ...] = ()
    has_stacks: bool = False

"""What `heap` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.account import Account, Walk
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.caveats import Caveat
from tracer.capture.model.choice import Choice
from tracer.capture.model.heap import AllocatorInfo, Root, Scan, Suppressed
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame, Stack


class Fate(Choice):
    """Whether anything leads to a block."""

    # Only its holder does.
    RETAINED = enum.auto()
    # Other holders do too.
    SHARED = enum.auto()
    LOST = enum.auto()
    # No pointer was found, but not every root could be read.
    UNPROVEN = enum.auto()
    # No search for pointers was made.
    UNKNOWN = enum.auto()


@dataclass(frozen=True, slots=True)
class Group:
    """The blocks of one process that have the same type, fate and holder."""

    pid: int
    type: BlockType
    fate: Fate
    bytes: int
    count: int
    # The size that most of them have.
    size: int
    # How much of them is in memory or in swap.
    resident: int
    holder: Root | None = None
    # The types on the way to them: from the holder, or from the lost block that points to them.
    path: tuple[BlockType, ...] = ()
    # Whether each is lost as a part of a ring of pointers.
    is_cycle: bool = False
    # With --payloads: the start of one of them, as Latin-1.
    payload: str | None = None

    @property
    def stack(self) -> Stack:
        """Its path as frames, from its own type out to its holder, for profiles and filters."""
        types = (Frame(str(each), "", 0) for each in (self.type, *reversed(self.path)))
        name = self.holder.name if self.holder else f"[{self.fate}]"
        return Stack((*types, Frame(name, self.holder.module if self.holder else "", 0)))


@dataclass(frozen=True)
class Census:
    """What one process holds."""

    pid: int
    account: Account
    # Only glibc's blocks are walked.
    allocators: tuple[AllocatorInfo, ...] = ()
    walk: Walk | None = None
    scan: Scan | None = None
    not_scanned: Caveat | None = None
    # What a core lacks, or why the walk is not whole.
    missing: tuple[Caveat, ...] = ()
    is_core: bool = False


@dataclass(frozen=True)
class CensusCapture(Capture):
    """What some processes held at one moment."""

    command: ClassVar[str] = "heap"
    stacks_member: ClassVar[str] = "groups"

    censuses: tuple[Census, ...]
    groups: tuple[Group, ...]
    suppressed: tuple[Suppressed, ...] = ()

"""What `heap` found."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from tracer.capture.model.account import Account
from tracer.capture.model.caveats import Caveat
from tracer.capture.model.choice import Choice
from tracer.capture.model.heap import AllocatorInfo, Root, Scan, Suppressed
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame, Stack


class TypeKind(Choice):
    """The pattern by which a block was recognised."""

    UNKNOWN = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    POOL = enum.auto()
    GOBJECT = enum.auto()
    SLICES = enum.auto()
    TREE_NODE = enum.auto()
    LIST_NODE = enum.auto()
    HASH_NODE = enum.auto()
    HASH_BUCKETS = enum.auto()
    VECTOR = enum.auto()
    DEQUE = enum.auto()
    STRING = enum.auto()
    TEXT = enum.auto()


# Suppressions, filters and profiles go by these names, so they are a part of the interface.
_TYPE_NAMES = {
    TypeKind.UNKNOWN: "{size} B",
    TypeKind.CLASS: "{name}",
    TypeKind.ARRAY: "{name}[]",
    TypeKind.POOL: "pool with {name}",
    TypeKind.GOBJECT: "{name}",
    TypeKind.SLICES: "GSlice page of {name}",
    TypeKind.TREE_NODE: "std::map node",
    TypeKind.LIST_NODE: "std::list node",
    TypeKind.HASH_NODE: "std::unordered_map node",
    TypeKind.HASH_BUCKETS: "std::unordered_map buckets",
    TypeKind.VECTOR: "std::vector{of} buffer",
    TypeKind.DEQUE: "std::deque buffer",
    TypeKind.STRING: "std::string buffer",
    TypeKind.TEXT: "text",
}


@dataclass(frozen=True, slots=True)
class BlockType:
    """What some blocks are. Those that match no pattern are told apart by their size."""

    kind: TypeKind = TypeKind.UNKNOWN
    name: str = ""
    size: int = 0

    def __str__(self) -> str:
        of = f"<{self.name}>" * bool(self.name)
        return _TYPE_NAMES[self.kind].format(name=self.name, size=self.size, of=of)

    @property
    def is_object(self) -> bool:
        return self.kind in (TypeKind.CLASS, TypeKind.GOBJECT)

    @property
    def is_known(self) -> bool:
        return self.kind != TypeKind.UNKNOWN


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


class DamageKind(Choice):
    """Which of the allocator's own records is wrong."""

    SIZE = enum.auto()
    FREE_LIST = enum.auto()


@dataclass(frozen=True)
class Damage:
    """A word of the allocator's that cannot be right."""

    kind: DamageKind
    address: int


@dataclass(frozen=True)
class ArenaUse:
    """The bytes of one of glibc's arenas."""

    used: int
    free: int
    resident_free: int


@dataclass(frozen=True)
class Walk:
    """The totals of a walk through glibc's heap."""

    used_bytes: int
    used_count: int
    # The main arena comes first.
    arenas: tuple[ArenaUse, ...]
    # The free bytes in the threads' caches, which mallinfo2 counts as used.
    cached_bytes: int
    # What malloc_trim would give back.
    trimmable_bytes: int
    is_complete: bool
    damage: tuple[Damage, ...] = ()

    @property
    def free_bytes(self) -> int:
        return sum(each.free for each in self.arenas)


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

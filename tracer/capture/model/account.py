"""Where all of a process's memory is, and how that changes."""

import enum
from dataclasses import dataclass

from tracer.capture.model.choice import Choice


class PartKind(Choice):
    """What a part of an account is used for. No byte is in two of them."""

    USED = enum.auto()
    FREE = enum.auto()
    GO_LIVE = enum.auto()
    GO_IDLE = enum.auto()
    GO_STACKS = enum.auto()
    GO_RUNTIME = enum.auto()
    STACKS = enum.auto()
    ANONYMOUS = enum.auto()
    SHARED = enum.auto()
    FILES = enum.auto()
    SWAP = enum.auto()


@dataclass(frozen=True)
class AccountPart:
    """Some bytes of one kind. For one mapping, it also has the mapping's name and address."""

    kind: PartKind
    bytes: int
    name: str = ""
    address: int = 0


@dataclass(frozen=True)
class Account:
    """The parts of a process's memory, which add up to its RSS and its swap."""

    parts: tuple[AccountPart, ...]
    # The largest mappings that are not glibc's heap.
    mappings: tuple[AccountPart, ...] = ()

    @property
    def total(self) -> int:
        return sum(each.bytes for each in self.parts)

    @property
    def private(self) -> int:
        """The bytes that only this process is charged for, and that the kernel cannot drop."""
        return self.total - self.bytes_of(PartKind.FILES) - self.bytes_of(PartKind.SHARED)

    def bytes_of(self, kind: PartKind) -> int:
        return sum(each.bytes for each in self.parts if each.kind == kind)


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


class RuntimeKind(Choice):
    """A language runtime that manages a heap of its own."""

    JVM = enum.auto()
    V8 = enum.auto()
    DOTNET = enum.auto()
    PYTHON = enum.auto()
    RUBY = enum.auto()


@dataclass(frozen=True)
class ManagedHeap:
    """A heap that memtrace cannot look into, and the module that has its runtime's code."""

    kind: RuntimeKind
    module: str


@dataclass(frozen=True)
class BlocksOfSize:
    """Some blocks that are known only by their usable size."""

    size: int
    count: int


@dataclass(frozen=True)
class Growth:
    """A rise in memory that is large enough to matter."""

    bytes: int
    # Whether it went on to the end of the trace. The rate needs a longer trace than this does.
    is_ongoing: bool = False
    bytes_per_hour: int | None = None
    # For how long before the end it had been level.
    level_seconds: float = 0


@dataclass(frozen=True)
class AccountChange:
    """A process's accounts at the start and at the end of a trace, in the same detail."""

    first: Account
    last: Account
    # Of its private memory; of the part of that which no stack explains; and of new shared memory.
    private: Growth | None = None
    unexplained: Growth | None = None
    shared: Growth | None = None
    managed: ManagedHeap | None = None
    # These need a walk of glibc's heap: the last one; the change in the bytes of its blocks,
    # touched or not; the blocks that increased the most; and those that pin the most free memory.
    walk: Walk | None = None
    allocated: int = 0
    increased: BlocksOfSize | None = None
    pinning: BlocksOfSize | None = None

    @property
    def private_change(self) -> int:
        return self.last.private - self.first.private

    def of(self, *kinds: PartKind) -> int:
        """Returns the change of these parts."""
        return sum(self.last.bytes_of(each) - self.first.bytes_of(each) for each in kinds)

"""Where all of a process's memory is."""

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

    def bytes_of(self, kind: PartKind) -> int:
        return sum(each.bytes for each in self.parts if each.kind == kind)

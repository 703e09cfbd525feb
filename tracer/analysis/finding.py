"""A finding: one thing that is wrong with a process's memory."""

import enum
from dataclasses import dataclass

from tracer.capture.model.account import Account, AccountChange, PartKind
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.heap import Holder, Root
from tracer.capture.model.stacks import Frame, Stack

# Free memory is a finding if it is this large, and this much of the process.
_LEAST_FREE_BYTES, _LEAST_FREE_SHARE = 2**24, 0.25


class Cause(enum.StrEnum):
    """Why the memory is there."""

    CORRUPT = enum.auto()
    LOST = enum.auto()
    GROWING = enum.auto()
    FRAGMENTATION = enum.auto()
    SHARED = enum.auto()
    RUNTIME = enum.auto()
    UNEXPLAINED = enum.auto()


@dataclass(frozen=True)
class Finding:
    """A census fills in only the members up to `address`."""

    cause: Cause
    pid: int
    bytes: int = 0
    count: int | None = None
    type: BlockType | None = None
    is_cycle: bool = False
    address: int | None = None
    bytes_per_hour: int | None = None
    # How much of the process's change during the trace it explains.
    change: int = 0
    # More of the same, from before the trace; or else all of it is from then.
    earlier_bytes: int = 0
    is_old: bool = False
    # Its evidence, led by the stack that it blames.
    holders: tuple[Holder, ...] = ()
    caller: Frame | None = None
    held_by: Root | None = None
    # The account of its process; and with no stack, the part of that which grew the most.
    account: AccountChange | None = None
    part: PartKind | None = None
    # Those that have the same finding. Its figures are the sum of all.
    other_pids: tuple[int, ...] = ()

    @property
    def stack(self) -> Stack | None:
        return self.holders[0].stack if self.holders and self.holders[0].stack.frames else None


def is_fragmented(account: Account) -> bool:
    free = account.bytes_of(PartKind.FREE)
    return free >= max(_LEAST_FREE_BYTES, _LEAST_FREE_SHARE * account.total)

"""The interface of whatever brings a process's blocks into the kernel's tables."""

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tracer.arrays import Span
from tracer.memory.allocators.search import Allocator
from tracer.memory.sources.probes import Plan
from tracer.process.image.image import LoadedObject
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Process
from tracer.process.ptrace.holds import Hold


@dataclass(frozen=True)
class Program:
    """What a process runs now, between two execs."""

    process: Process
    space: AddressSpace
    objects: Sequence[LoadedObject]
    allocators: Sequence[Allocator]


class BlockSource(abc.ABC):
    """Records the blocks of one process, through all its execs."""

    # Whether a child that is not traced inherits breakpoints that it keeps hitting.
    slows_children = True

    @abc.abstractmethod
    def prepare(self, program: Program, hold: Hold | None) -> Plan:
        """Returns the probes to attach. `hold` is one that the process is in already."""

    def poll(self) -> None:  # noqa: B027
        """Runs when recording begins, and then several times a second."""

    def close(self) -> None:  # noqa: B027
        """Takes back what it has changed in the process."""

    @property
    def sees_every_free(self) -> bool:
        return True

    @property
    def complete_since(self) -> int:
        """A block that is older, on the kernel's clock, may have been freed unseen."""
        return 0

    @property
    def missed_files(self) -> Collection[str]:
        """The names of the files whose calls it cannot see."""
        return ()

    @property
    def own_memory(self) -> Span | None:
        """What it has mapped into the process, which is none of the process's growth."""
        return None

    def can_be_bypassed(self) -> bool:
        """Returns whether the program may free any block unseen, however new."""
        return False

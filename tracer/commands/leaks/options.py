"""What the user asked of `leaks`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracer.analysis.suppressions import Rule
from tracer.memory.allocators.search import AllocatorChoice


@dataclass(frozen=True)
class HeapOptions:
    """The options of `leaks`, parsed and checked."""

    allocator: AllocatorChoice = field(default_factory=AllocatorChoice)
    older: float = 0.5
    min_size: int | None = None
    max_size: int | None = None
    list_blocks: bool = False
    # A share of the time that a process has.
    max_overhead: float = 0.33
    follow: bool = False
    scan: bool = True
    pause: bool = False
    suppressions: Sequence[Rule] = ()
    # The mean bytes between samples, or 0 to record every block.
    sample: int = 0
    fast: bool = False

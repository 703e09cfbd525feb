"""What `rss` found."""

from dataclasses import dataclass

from tracer.capture.heap import Holder
from tracer.capture.run import Run

KINDS = ("heap", "anonymous", "file", "shared", "stack", "swap")


@dataclass(frozen=True)
class Part:
    """One mapping, or several with one name, and its bytes at the start and now."""

    kind: str
    name: str
    start: int
    now: int


@dataclass(frozen=True)
class Footprint:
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

    @property
    def verdict(self) -> str:
        return "growing" if self.is_growing else "steady"


@dataclass(frozen=True)
class RssCapture:
    run: Run
    footprints: tuple[Footprint, ...]
    # With --stacks: who first touched the pages that are still in memory.
    holders: tuple[Holder, ...] = ()
    has_stacks: bool = False

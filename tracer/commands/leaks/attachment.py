"""The state of the probes on one process."""

from dataclasses import dataclass, field

from tracer.commands.leaks.options import HeapOptions
from tracer.memory.allocators.search import GLIBC, Allocator
from tracer.memory.sources.probes import NO_PLAN, Plan
from tracer.memory.sources.source import BlockSource
from tracer.process.image.image import LoadedObject
from tracer.process.proc.process import Process
from tracer.recording.blocks.history import HeapHistory
from tracer.recording.blocks.tables import Usage
from tracer.runtimes.go.heap import GoHeap


@dataclass
class Attachment:
    """How one process is being traced. Only the `Attacher` changes it."""

    process: Process
    source: BlockSource
    history: HeapHistory
    # The target that it is or descends from, unless that is a launched command.
    attached_root: Process | None = None
    is_followed: bool = False
    global_pid: int = 0
    children: int = 0

    allocators: list[Allocator] = field(default_factory=list)
    go: GoHeap | None = None
    # That stops its own threads with ptrace at the exit, and fails if another tracer has them.
    has_leak_sanitizer: bool = False

    plan: Plan = NO_PLAN
    probe_set: int = 0
    links: list[int] = field(default_factory=list)
    # Whether the probes go on firing after the exit of the thread that they are bound to.
    outlasts_thread: bool = False
    # Whether they are silent now, and when they last came back after a silence.
    is_blind: bool = False
    complete_since: int = 0
    # Whether they were taken off: because they cost too much, or because the trace is over.
    is_cut_off: bool = False
    is_detached: bool = False

    @property
    def mm_id(self) -> int:
        return self.history.mm_id

    @property
    def glibc(self) -> LoadedObject | None:
        return next((each.owner for each in self.allocators if each.name == GLIBC), None)

    @property
    def go_bytes(self) -> int:
        return self.go.bytes if self.go else 0

    def may_miss_frees(self, usage: Usage) -> bool:
        has_gaps = self.complete_since or self.is_blind or usage["unseen_frees"]
        return bool(has_gaps or not self.source.sees_every_free)

    def misses_frees(self, usage: Usage, options: HeapOptions) -> bool:
        """Returns whether blocks were handed out while they still counted as held, unexpectedly."""
        # A pool's first block has the address of its arena.
        allowed = usage["allocations"] // 20 if options.allocator.pool else 0
        return self.source.sees_every_free and usage["unseen_frees"] > allowed

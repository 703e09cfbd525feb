"""What is known about one traced process."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tracer.allocators.search import GLIBC, Allocator
from tracer.capture.heap import HeapActivity, Holder, Moment, Resident
from tracer.capture.trend import Series
from tracer.fast.gate import Gate
from tracer.golang.heap import GoHeap
from tracer.heap.probes import NO_PLAN, Plan
from tracer.heap.ranges import Ranges
from tracer.heap.tables import NO_USAGE, Blocks, Totals, Usage
from tracer.kernel.maps import Records
from tracer.scan.scanner import Reachability
from tracer.target.loader import LoadedObject
from tracer.target.process import Process
from tracer.target.resident import ResidentReader

_FIRST_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Sample:
    # The origins that hold anything, in order, and their bytes.
    origins: Records
    sizes: Records
    heap_bytes: int
    resident: Resident | None


@dataclass
class TracedHeap:
    process: Process
    # The target that it is or descends from, unless that is a launched command.
    attached_root: Process | None = None
    is_followed: bool = False
    global_pid: int = 0
    image: int = 0
    program: str = ""
    # On the kernel's clock, in nanoseconds: when the image was first seen, and when it went.
    entered_at: int = 0
    ended_at: int = 0
    execs: int = 0
    # In the copy that is kept at an exec: which exec that was.
    before_exec: int | None = None
    allocators: list[Allocator] = field(default_factory=list)
    go: GoHeap | None = None
    gate: Gate | None = None
    # This stays set when the gate is closed.
    is_gated: bool = False
    # The files whose calls could not be led to the gate.
    ungated: set[str] = field(default_factory=set)
    plan: Plan = NO_PLAN
    probe_set: int = 0
    links: list[int] = field(default_factory=list)
    # Whether the probes go on firing after the exit of the thread that they are bound to.
    outlasts_anchor: bool = False
    # Whether they have fallen silent for good, and when they last came back after a silence.
    is_blind: bool = False
    complete_since: int = 0
    # Whether they were taken off because they cost too much.
    is_cut_off: bool = False
    children: int = 0
    # That stops its own threads with ptrace at the exit, and fails if another tracer has them.
    has_leak_sanitizer: bool = False
    usage: Usage = field(default_factory=NO_USAGE.copy)
    ranges: Ranges = field(default_factory=Ranges)
    samples: Series[Sample] = field(default_factory=lambda: Series(_FIRST_SAMPLE_SECONDS))
    # Set by the scan, with the blocks that it judged.
    blocks: Blocks | None = None
    totals: Totals | None = None
    reachability: Reachability | None = None
    not_scanned: str | None = None
    # Set once the process has been reported on for the last time.
    final: tuple[list[Holder], HeapActivity] | None = None

    @property
    def glibc(self) -> LoadedObject | None:
        return next((each.owner for each in self.allocators if each.name == GLIBC), None)

    @property
    def may_miss_frees(self) -> bool:
        return bool(
            self.is_gated or self.complete_since or self.is_blind or self.usage["unseen_frees"]
        )

    def enter_image(self, image: int, when: int) -> None:
        self.image, self.entered_at, self.ended_at = image, when, 0
        self.ranges, self.complete_since, self.go = Ranges(), 0, None
        self.samples = Series(_FIRST_SAMPLE_SECONDS)
        self.blocks = self.totals = self.reachability = None

    def sample(self, keys: Records, origins: Records) -> Sample:
        """Takes all of the kernel's origins."""
        own = (origins["image"] == self.image) & (origins["bytes"] > 0)
        mapped: Counter[int] = Counter()
        for each in self.ranges.all:
            mapped[each.origin] += each.end - each.start
        keys = np.append(keys[own], np.array(list(mapped), np.uint64))
        sizes = np.append(origins["bytes"][own], np.array(list(mapped.values()), np.int64))
        held = int(origins["bytes"][own].sum()) + (self.go.bytes if self.go else 0)
        resident, order = None, np.argsort(keys, kind="stable")
        with contextlib.suppress(OSError):
            resident = None if self.ended_at else ResidentReader(self.process).read()
        return Sample(keys[order], sizes[order], held, resident)

    def moments(self, last: tuple[float, Sample]) -> tuple[Moment, ...]:
        series = (*zip(self.samples.times, self.samples.values, strict=True), last)
        return tuple(Moment(round(t, 3), s.heap_bytes, s.resident) for t, s in series if s.resident)

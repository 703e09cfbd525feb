"""A Go heap over the course of a trace, as holders."""

import contextlib
import math
import time
from dataclasses import dataclass

import numpy as np

from tracer.analysis.stack_growth import stack_rates
from tracer.analysis.trend import Series, per_hour
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import AllocatorInfo, AllocatorKind, Holder, Source
from tracer.capture.model.stacks import Frame, Stack
from tracer.process.image.image import LoadedObject
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Process
from tracer.runtimes.go.profile import GoProfile, InUse
from tracer.runtimes.go.runtime import GoRuntime, UnreadableGo

_FIRST_SAMPLE_SECONDS = 0.25
# Reading the profile may take this share of memtrace's time.
_READING_SHARE = 0.05
_RUNTIME = ("runtime.", "internal/runtime/")


@dataclass(frozen=True)
class GoReading:
    """What a Go heap held when it was last read, or why it cannot be read."""

    info: AllocatorInfo
    holders: tuple[Holder, ...]
    problem: Caveat | None


class GoHeap:
    """The heap of one Go process, read from its profile at each poll."""

    def __init__(self, process: Process, space: AddressSpace, program: LoadedObject) -> None:
        self._space = space
        self._process = process
        self._program = program
        self._reader: tuple[GoRuntime, GoProfile] | None = None
        self._samples: Series[dict[tuple[int, ...], int]] = Series(_FIRST_SAMPLE_SECONDS)
        self._latest: dict[tuple[int, ...], InUse] = {}
        self._latest_time = self._next_reading = 0.0
        self._rate = 0
        # Why the last reading failed, if it did.
        self.problem: Caveat | None = Caveat(CaveatKind.GO_NOT_STARTED)

    def reading(self) -> GoReading:
        info = AllocatorInfo(AllocatorKind.GO_PROFILE, sample=self._rate)
        return GoReading(info, tuple(self._holders()), self.problem)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self._latest.values())

    def poll(self, elapsed: float) -> None:
        if self._samples.is_due(elapsed) and elapsed >= self._next_reading:
            start = time.thread_time()
            is_first = not self._reader
            if self.read(elapsed):
                self._samples.add(
                    elapsed, {stack: each.bytes for stack, each in self._latest.items()}
                )
            self._next_reading = (
                elapsed + (0 if is_first else time.thread_time() - start) / _READING_SHARE
            )

    def read(self, elapsed: float) -> bool:
        """Reads the profile, and returns whether that worked.

        Once the process has gone or exec'd, the last reading stands.
        """
        reading: tuple[dict[tuple[int, ...], InUse], int, Caveat | None]
        with contextlib.suppress(OSError):
            try:
                if not self._reader:
                    runtime = GoRuntime(self._program)
                    self._reader = runtime, GoProfile(self._process, runtime)
                reading = self._reader[1].read(), self._reader[1].rate(), None
            except UnreadableGo as reason:
                reading = {}, self._rate, reason.caveat
            if self._space.is_current:
                self._latest, self._rate, self.problem = reading
                self._latest_time = elapsed
                return not self.problem
        return False

    def _holders(self) -> list[Holder]:
        if not self._reader or self.problem:
            return []
        groups: dict[tuple[object, ...], tuple[Stack, list[tuple[int, ...]]]] = {}
        for addresses in self._latest:
            frames = _program_frames(tuple(map(self._reader[0].frame, addresses)))
            # Calls on one line look alike in a report, so they count as one.
            lines = tuple([(each.function or each.offset, each.line) for each in frames])
            groups.setdefault(lines, (Stack(frames), []))[1].append(addresses)

        times = [*self._samples.times, self._latest_time]
        series = [
            *self._samples.values,
            {stack: each.bytes for stack, each in self._latest.items()},
        ]
        rows = [
            [sum(sample.get(m, 0) for m in members) for sample in series]
            for _, members in groups.values()
        ]
        sizes = np.array(rows, np.int64).reshape(len(groups), len(series))
        rates = stack_rates(times, sizes, [stack for stack, _ in groups.values()])
        return [
            Holder(
                self._process.pid,
                stack,
                row[-1],
                sum(self._latest[each].count for each in members),
                source=Source.GO,
                is_growing=rate > 0,
                bytes_per_hour=per_hour(rate, times),
                error_bytes=round(math.hypot(*(self._latest[each].error for each in members))),
                growth_bytes=row[-1] - row[0],
            )
            for (stack, members), row, rate in zip(
                groups.values(), rows, rates.tolist(), strict=True
            )
        ]


def _program_frames(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """As in pprof, a stack starts above the runtime's allocator, unless it is all runtime."""
    frames = tuple(frame for frame in frames if frame.function != "runtime.goexit")
    first = next(
        (at for at, frame in enumerate(frames) if not (frame.function or "").startswith(_RUNTIME)),
        0,
    )
    return frames[first:]

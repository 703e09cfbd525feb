"""One second's samples of one thread, and the verdict on them."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tracer.capture.model.children import Disposition, Spin, SpinKind
from tracer.capture.model.stacks import Frame, Stack
from tracer.process.proc.process import Process, own_id, read_status
from tracer.recording.spins.loops import cycle_without_progress
from tracer.recording.stacks.collector import RawStack
from tracer.recording.syscalls.notation import call_text
from tracer.recording.syscalls.record import CallEvent, RawCall

# A computation may look at the clock now and then. Below this rate, the calls are not the loop.
_LEAST_CALLS_A_SECOND = 1000
_LEAST_FAULTS_A_SECOND = 100
_TERM = 1 << signal.SIGTERM - 1
_SIGNAL_RETURN = "rt_sigreturn"


@dataclass(frozen=True)
class Loop:
    """What a spinning thread repeats, and how often."""

    kind: SpinKind
    cycle: tuple[str, ...] = ()
    per_second: float = 0


@dataclass
class SampleWindow:
    """The stacks and the system calls that were sampled from one thread."""

    # Each a struct sample_event.
    samples: list[Any] = field(default_factory=list)
    stacks: list[RawStack | None] = field(default_factory=list)
    histories: list[list[CallEvent]] = field(default_factory=list)

    def loop(self) -> Loop | None:
        """Returns the loop, or None if the thread is getting work done."""
        first, last = self.samples[0], self.samples[-1]
        seconds = (last.time - first.time) / 1e9
        faults = (last.handled.repeats - first.handled.repeats) / seconds
        is_same_fault = (first.handled.pc, first.handled.tid) == (last.handled.pc, last.event.tid)
        histories = [
            [each.call for each in history if each.sequence >= first.calls]
            for history in self.histories
        ]
        cycles = [cycle for cycle in map(cycle_without_progress, histories) if cycle]
        # A busy program has idle moments, and a spinning one may serve a request now and then.
        makes_no_progress = len(cycles) * 4 > len(histories) * 3
        rate = (last.calls - first.calls) / seconds

        if is_same_fault and faults >= _LEAST_FAULTS_A_SECOND and makes_no_progress:
            return Loop(SpinKind.FAULT, _texts(cycles), faults)
        if makes_no_progress and rate >= _LEAST_CALLS_A_SECOND:
            return Loop(SpinKind.SYSCALL, _texts(cycles), rate)
        if not rate or (histories and all(c.name == _SIGNAL_RETURN for h in histories for c in h)):
            return Loop(SpinKind.CPU)
        return None

    def always_blocked(self) -> int:
        return int(reduce(lambda mask, sample: mask & sample.blocked, self.samples, -1))


def _texts(cycles: Sequence[Sequence[RawCall]]) -> tuple[str, ...]:
    return Counter(tuple(map(call_text, cycle)) for cycle in cycles).most_common(1)[0][0]


def typical_stack(stacks: Sequence[Stack]) -> tuple[Stack, Frame | None]:
    """The most frequent stack, and its innermost frame that all of them share."""
    stacks = [stack for stack in stacks if not stack.cut] or stacks
    typical = Counter(stacks).most_common(1)[0][0]
    shared = set.intersection(*(set(map(_function, stack.frames)) for stack in set(stacks)))
    return typical, next((frame for frame in typical.frames if _function(frame) in shared), None)


def is_same_loop(one: Spin, other: Spin) -> bool:
    """What the samples share may be a caller one time, and its callee the next."""

    def outline(spin: Spin) -> tuple[object, ...]:
        return spin.tid, spin.kind, sorted(call.partition("(")[0] for call in spin.cycle)

    def encloses(outer: Spin, inner: Spin) -> bool:
        return not outer.shared or _function(outer.shared) in map(_function, inner.stack.frames)

    return outline(one) == outline(other) and (encloses(one, other) or encloses(other, one))


def _function(frame: Frame) -> tuple[str, str | int]:
    return frame.module, frame.function or frame.offset


def sigterm_disposition(
    process: Process, tid: int, always_blocked: int
) -> tuple[Disposition, bool]:
    """What SIGTERM would meet, and whether one is pending. Any thread may take it."""
    own = read_status(process.folder / f"task/{tid}")
    others = (
        read_status(process.folder / f"task/{each}") for each in process.threads() if each != tid
    )

    def has_term(status: dict[str, str], key: str) -> bool:
        return bool(int(status[key], 16) & _TERM)

    is_pending = has_term(own, "ShdPnd") or has_term(own, "SigPnd")
    if has_term(own, "SigIgn"):
        return Disposition.IGNORED, is_pending
    if always_blocked & _TERM and all(has_term(each, "SigBlk") for each in others):
        return Disposition.BLOCKED, is_pending
    if has_term(own, "SigCgt"):
        return Disposition.CAUGHT, is_pending
    # The first process of a PID namespace gets only the signals that it has a handler for.
    return Disposition.IGNORED if own_id(process.folder) == 1 else Disposition.DEFAULT, is_pending

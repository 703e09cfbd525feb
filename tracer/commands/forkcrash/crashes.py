"""Groups equal crashes, and explains each group from its first."""

import ctypes
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracer.analysis.blame import fork_handler_index
from tracer.binary.symbolizer import ModuleNames
from tracer.capture.model.children import Ancestry, Crash, CrashKind, Fault, Phase
from tracer.capture.model.stacks import Stack
from tracer.recording.stacks.collector import RawStack
from tracer.recording.syscalls.descriptors import describe
from tracer.recording.syscalls.faults import fault_of, is_stack_overflow, task_name
from tracer.recording.syscalls.notation import body_text
from tracer.recording.syscalls.record import CallEvent
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.signals import signal_name

_MAX_GROUPS = 1000
_MAX_LISTED_PIDS = 10_000
# A handler that passes a fault on to another thread does so at once.
_HANDOVER_NANOSECONDS = 2 * 10**9


@dataclass
class Group:
    """The children that died or hung in the same way and at the same place."""

    first: Crash
    # The first's last calls, and its phase as a key of the map `healthy`.
    history: Sequence[CallEvent] = ()
    phase_key: int = 0
    count: int = 0
    pids: list[int] = field(default_factory=list)
    roots: dict[int, None] = field(default_factory=dict)


class Crashes:
    """All groups of crashes so far."""

    def __init__(self, recorder: SyscallRecorder) -> None:
        self._recorder = recorder
        self._stacks = recorder.stacks
        self._groups: dict[Hashable, Group] = {}
        self._new: list[Group] = []
        self._stacks.modules.on_load = self._locate_abort_message

    def __len__(self) -> int:
        return sum(group.count for group in self._groups.values())

    def add_death(self, event: Any, history: Sequence[CallEvent]) -> None:
        """Takes a struct crash_event."""
        pid, fault = event.event.pid, event.fatal
        raw = self._stacks.take(fault.stack)
        original = self._stacks.raw(event.handled.stack)
        raised_again_as = None
        if original and _is_raised_again(event, raw, original):
            raised_again_as, fault, raw = signal_name(fault.signal), event.handled, original
        described = fault_of(fault, pid)
        (stack,) = self._stacks.named([raw])
        # By line, since a compiler may copy a call. An overflow strikes anywhere in its recursion.
        places = [(f.module, f.function, f.line or f.offset) for f in stack.frames]
        where = frozenset(places[1:][-32:]) if is_stack_overflow(fault) else tuple(places)
        is_target, has_execed = not event.lineage.generation, event.lineage.has_execed
        key = (
            fault.signal,
            where,
            is_target,
            has_execed,
            described.sender and described.sender.name,
        )
        message = os.fsdecode(ctypes.string_at(event.message)).strip() or None

        if key not in self._groups:
            ancestry = self._recorder.ancestry_of(event.lineage, fault.time)
            first = new_crash(CrashKind.CRASH, task_name(event.name), ancestry, stack, described)
            calls = history[: _calls_before(history, fault.time)] if raised_again_as else history
            self._open(
                key, Group(replace(first, raised_again_as=raised_again_as), calls, event.phase)
            )
        group = self._count(key, pid, event.lineage.root)
        if group and message and not group.first.message:
            group.first = replace(group.first, message=message)

    def add_stuck(self, crash: Crash, pid: int, history: Sequence[CallEvent] = ()) -> None:
        key = (crash.kind, crash.stack)
        if key not in self._groups:
            self._open(key, Group(crash, history))
        self._count(key, pid, crash.ancestry.root)

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def take_new(self) -> tuple[Crash, ...]:
        """Returns the groups that have been opened since the last call."""
        new, self._new = self._new, []
        return tuple(map(self.summary, new))

    def all(self) -> tuple[Crash, ...]:
        return tuple(sorted(map(self.summary, self._groups.values()), key=lambda each: -each.count))

    def summary(self, group: Group) -> Crash:
        """Explains one group.

        Children that have come through since the first crash count as healthy too.
        """
        healthy = self._healthy(group.phase_key) or 0
        usual = [self._healthy(call.step) is not None for call in group.history]
        first_unusual = usual.index(False) if healthy and not all(usual) else None
        calls = [each.call for each in group.history[first_unusual or 0 :]]
        sockets = (describe(call, slot) for call in reversed(calls) for slot in (0, 1))
        return replace(
            group.first,
            count=group.count,
            pids=tuple(group.pids),
            roots=tuple(group.roots),
            calls=(*(body_text(call.body) for call in group.history), *group.first.calls),
            healthy_children=healthy,
            first_unusual_call=first_unusual,
            connections=tuple(dict.fromkeys(each.peer for each in sockets if each and each.peer)),
        )

    def _healthy(self, key: int) -> int | None:
        found = self._recorder.kernel.maps["healthy"].get(ctypes.c_uint64(key), ctypes.c_uint64)
        return None if found is None else int(found.value)

    def _open(self, key: Hashable, group: Group) -> None:
        if len(self._groups) < _MAX_GROUPS:
            self._groups[key] = group
            self._new.append(group)

    def _count(self, key: Hashable, pid: int, root: int) -> Group | None:
        group = self._groups.get(key)
        if not group:
            self._recorder.kernel.count_dropped(events=1)
        # Two threads that crash in the same instant can both be reported.
        elif group.pids[-1:] != [pid]:
            group.count += 1
            group.roots[root] = None
            if len(group.pids) < _MAX_LISTED_PIDS:
                group.pids.append(pid)
        return group

    def _locate_abort_message(self, number: int, names: ModuleNames) -> None:
        elf = names.elf
        symbol = elf.exports.find("__abort_msg")
        if not symbol and not elf.segment("PT_INTERP") and not elf.exports:
            symbol = elf.symbols.find("__abort_msg")
        if symbol and (code := next((each for each in elf.segments if each.is_code), None)):
            distance = ctypes.c_uint64(symbol.address - code.address + code.offset)
            self._recorder.kernel.maps["abort_messages"].set(ctypes.c_uint32(number), distance)


def new_crash(
    kind: CrashKind, name: str, ancestry: Ancestry, stack: Stack, fault: Fault | None = None
) -> Crash:
    phase = Phase.AFTER_EXEC if ancestry.has_execed else Phase.BEFORE_EXEC
    if fork_handler_index(stack) is not None:
        phase = Phase.ATFORK
    return Crash(kind, name, 0, (), (), ancestry, phase, stack, fault)


def _frames(raw: RawStack | None) -> list[int]:
    return memoryview(raw[0]).cast("Q").tolist() if raw else []


def _is_raised_again(event: Any, final: RawStack | None, original: RawStack) -> bool:
    """The handler is still on the stack or has just returned, or it signalled another thread."""
    fatal, handled = event.fatal, event.handled
    if fatal.tid == handled.tid:
        return bool(original[0]) and _frames(original)[0] in _frames(final)
    is_from_itself = fatal.code <= 0 and fatal.sender.pid == event.event.pid
    is_prompt = fatal.time - handled.time < _HANDOVER_NANOSECONDS
    return bool(is_from_itself and is_prompt and fatal.signal == handled.signal)


def _calls_before(history: Sequence[CallEvent], time: int) -> int:
    return next((at for at, call in enumerate(history) if call.start > time), len(history))

"""What changed between two captures, by function and not by address or line."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from tracer.analysis.callers import blamed_frame
from tracer.analysis.function_names import plain_name
from tracer.analysis.identity import frame_keys
from tracer.capture.model.heap import HeapCapture, Holder, Source
from tracer.capture.model.rss import MemoryKind, Part, RssCapture
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Frame

Key = tuple[str, ...]
_SAME_LENGTH = 1.03
# Where inlining hides the function that allocates, its blocks must be this alike in size.
_SAME_SIZE = 0.02
_MOST_CANDIDATES = 50
_NO_FRAME = Frame("a stack that was dropped", "", 0)


@dataclass(slots=True)
class Change:
    """One path of calls, in both captures."""

    # The largest holder with that path: in the new capture, if it has one.
    holder: Holder
    old_bytes: int = 0
    old_count: int = 0
    new_bytes: int = 0
    new_count: int = 0

    @property
    def caller(self) -> Frame:
        return blamed_frame(self.holder) or _NO_FRAME


@dataclass(frozen=True)
class Diff:
    """The change between two captures, by stack and by process."""

    old: Run
    new: Run
    old_bytes: int
    new_bytes: int
    # The units of work in each, if the user gave them.
    per: tuple[float, float] | None
    # The greatest change first.
    changes: list[Change]
    # For `rss`: each kind of memory of each process, from the old end to the new.
    footprints: tuple[Part, ...] = ()
    # If the traces differ in length: the seconds for which what piles up in both is counted.
    common_seconds: float | None = None

    def between(self, old: float, new: float) -> float:
        """The difference of two sizes: in bytes, or in bytes for each unit of work."""
        return new / self.per[1] - old / self.per[0] if self.per else new - old

    def amount(self, change: Change) -> float:
        return self.between(change.old_bytes, change.new_bytes)

    @property
    def total(self) -> float:
        return self.between(self.old_bytes, self.new_bytes)

    @property
    def share(self) -> float:
        """The total as a share of the old cost."""
        before = -self.between(self.old_bytes, 0)
        return self.total / before if before else float("inf") if self.total else 0

    def by_caller(self) -> list[tuple[Change, float]]:
        """Each allocating function's greatest change, and the sum of all of its changes."""
        groups: dict[object, list[Change]] = defaultdict(list)
        names: dict[int, object] = {}
        for change in (each for each in self.changes if self.amount(each)):
            frame = change.caller
            if id(frame) not in names:
                names[id(frame)] = (
                    plain_name(frame.function)
                    if frame.function
                    else (frame.module, frame.call_offset)
                )
            groups[names[id(frame)]].append(change)
        sums = ((group[0], sum(map(self.amount, group))) for group in groups.values())
        return sorted((each for each in sums if each[1]), key=lambda each: -abs(each[1]))


def compare(
    old: HeapCapture | RssCapture,
    new: HeapCapture | RssCapture,
    per: tuple[float, float] | None = None,
) -> Diff:
    footprints: tuple[Part, ...] = ()
    seconds = None if per else _common_seconds(old, new)
    before, after = (_within(each, seconds) for each in (old, new))
    totals = [sum(holder.weight for holder in each) for each in (before, after)]
    if isinstance(old, RssCapture) and isinstance(new, RssCapture):
        footprints = _compare_footprints(old, new, seconds)
        totals = [sum(part.start for part in footprints), sum(part.now for part in footprints)]
    diff = Diff(
        old.run, new.run, totals[0], totals[1], per, _match(before, after), footprints, seconds
    )
    diff.changes.sort(key=lambda change: -abs(diff.amount(change)))
    return diff


def _common_seconds(old: HeapCapture | RssCapture, new: HeapCapture | RssCapture) -> float | None:
    """A program that ran to its end has done all its work, however long that took."""
    shorter, longer = sorted((old, new), key=_counted_seconds)
    has_ended = any(each.ending for side in (old, new) for each in side.run.processes[:1])
    seconds = _counted_seconds(shorter)
    is_alike = _counted_seconds(longer) < _SAME_LENGTH * seconds
    footprints = longer.footprints if isinstance(longer, RssCapture) else ()
    grows = any(map(_piles_up, longer.holders)) or any(each.is_growing for each in footprints)
    return seconds if grows and seconds > 0 and not (has_ended or is_alike) else None


def _counted_seconds(capture: HeapCapture | RssCapture) -> float:
    return capture.run.duration - (capture.older if isinstance(capture, HeapCapture) else 0)


def _piles_up(holder: Holder) -> bool:
    return holder.source != Source.GO and holder.is_growing


def _within(capture: HeapCapture | RssCapture, seconds: float | None) -> Sequence[Holder]:
    """Returns what its holders would have added in a trace of that length.

    What only replaced older blocks is no cost, and follows the length of the trace alone.
    """
    share = seconds / _counted_seconds(capture) if seconds else 1

    def counted(holder: Holder) -> Holder:
        part = (1 - holder.replaced_bytes / max(1, holder.bytes)) * (
            share if _piles_up(holder) else 1
        )
        if part == 1:
            return holder
        resident = holder.resident_bytes and round(holder.resident_bytes * part)
        size, count = round(holder.bytes * part), round(holder.count * part)
        return replace(holder, bytes=size, count=count, resident_bytes=resident)

    return list(map(counted, capture.holders))


def _match(old: Sequence[Holder], new: Sequence[Holder]) -> list[Change]:
    old_frames, new_frames = map(_distinct_frames, (old, new))
    keys = frame_keys(old_frames, new_frames)
    changes: dict[Key, Change] = {}
    for side, holders in (("new", new), ("old", old)):
        for holder in sorted(holders, key=lambda each: -each.weight):
            key = tuple(filter(None, map(keys.__getitem__, map(id, holder.stack.frames))))
            # In two different stripped builds, only the blocks' size tells one stack from another.
            frame = blamed_frame(holder)
            if frame and not frame.function and "+0x" not in keys[id(frame)]:
                key += (str(holder.weight // max(1, holder.count)),)
            change = changes.get(key) or changes.setdefault(key, Change(holder))
            if side == "new":
                change.new_bytes += holder.weight
                change.new_count += holder.count
            else:
                change.old_bytes += holder.weight
                change.old_count += holder.count

    # A tail call, or inlining with no debug information, takes a function out of one build's
    # stacks. So the paths that found no partner try again, by the functions that both builds show.
    common = set.intersection(
        *({keys[id(frame)] for frame in side} for side in (old_frames, new_frames))
    )
    unmatched: dict[Key, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for key, change in changes.items():
        is_new = not (change.old_bytes or change.old_count)
        if is_new or not (change.new_bytes or change.new_count):
            unmatched[tuple(filter(common.__contains__, key))][is_new].append(key)
    for gone, added in unmatched.values():
        for old_key in gone:
            before = changes[old_key]
            for new_key in added[:_MOST_CANDIDATES]:
                if _is_same_code(old_key, before, new_key, after := changes[new_key]):
                    after.old_bytes, after.old_count = before.old_bytes, before.old_count
                    del changes[old_key]
                    added.remove(new_key)
                    break
    return list(changes.values())


def _is_same_code(old_key: Key, old: Change, new_key: Key, new: Change) -> bool:
    """One path must be the other with some frames left out. Two different functions never match."""
    shorter, longer = sorted((old_key, new_key), key=len)
    rest = iter(longer)
    if not all(each in rest for each in shorter):
        return False
    sizes = old.old_bytes / max(1, old.old_count), new.new_bytes / max(1, new.new_count)
    return shorter[:1] == longer[:1] or math.isclose(*sizes, rel_tol=_SAME_SIZE)


def _distinct_frames(holders: Sequence[Holder]) -> list[Frame]:
    frames = list(chain.from_iterable(holder.stack.frames for holder in holders))
    return list(dict(zip(map(id, frames), frames, strict=True)).values())


def _compare_footprints(
    old: RssCapture, new: RssCapture, seconds: float | None
) -> tuple[Part, ...]:
    """Processes are matched by name."""
    sizes: dict[tuple[MemoryKind, str], list[int]] = defaultdict(lambda: [0, 0])
    for side, capture in enumerate((old, new)):
        for footprint in capture.footprints:
            for part in footprint.kinds:
                sizes[part.kind, footprint.name][side] += part.now
            if seconds and footprint.is_growing and footprint.kinds:
                later = footprint.rss[-1] - round(
                    np.interp(seconds, footprint.times, footprint.rss)
                )
                most = max(footprint.kinds, key=lambda each: each.now - each.start)
                sizes[most.kind, footprint.name][side] -= later
    parts = (Part(kind, name, *both) for (kind, name), both in sizes.items())
    return tuple(sorted(parts, key=lambda part: -abs(part.now - part.start)))

"""What changed between two captures, by function and not by address or line."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from tracer.analysis.callers import caller_index
from tracer.analysis.function_names import plain_name
from tracer.analysis.identity import frame_keys
from tracer.capture.model.heap import HeapCapture, Holder
from tracer.capture.model.rss import MemoryKind, Part, RssCapture
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Frame

Key = tuple[str, ...]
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
        stack = self.holder.stack
        return stack.frames[caller_index(stack)] if stack.frames else _NO_FRAME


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
    totals = [sum(holder.weight for holder in each.holders) for each in (old, new)]
    if isinstance(old, RssCapture) and isinstance(new, RssCapture):
        footprints = _compare_footprints(old, new)
        totals = [sum(part.start for part in footprints), sum(part.now for part in footprints)]
    diff = Diff(
        old.run, new.run, totals[0], totals[1], per, _match(old.holders, new.holders), footprints
    )
    diff.changes.sort(key=lambda change: -abs(diff.amount(change)))
    return diff


def _match(old: Sequence[Holder], new: Sequence[Holder]) -> list[Change]:
    old_frames, new_frames = map(_distinct_frames, (old, new))
    keys = frame_keys(old_frames, new_frames)
    changes: dict[Key, Change] = {}
    for side, holders in (("new", new), ("old", old)):
        for holder in sorted(holders, key=lambda each: -each.weight):
            key = tuple(filter(None, map(keys.__getitem__, map(id, holder.stack.frames))))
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
        for old_key, new_key in zip(gone, added, strict=False):
            before, after = changes.pop(old_key), changes[new_key]
            after.old_bytes, after.old_count = before.old_bytes, before.old_count
    return list(changes.values())


def _distinct_frames(holders: Sequence[Holder]) -> list[Frame]:
    frames = list(chain.from_iterable(holder.stack.frames for holder in holders))
    return list(dict(zip(map(id, frames), frames, strict=True)).values())


def _compare_footprints(old: RssCapture, new: RssCapture) -> tuple[Part, ...]:
    """Processes are matched by name."""
    sizes: dict[tuple[MemoryKind, str], list[int]] = defaultdict(lambda: [0, 0])
    for side, capture in enumerate((old, new)):
        for footprint in capture.footprints:
            for part in footprint.kinds:
                sizes[part.kind, footprint.name][side] += part.now
    parts = (Part(kind, name, *both) for (kind, name), both in sizes.items())
    return tuple(sorted(parts, key=lambda part: -abs(part.now - part.start)))

"""Turns the holders of one process into findings. One cause is one finding, however many stacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from tracer.analysis.accounting import LEAST_GROWTH
from tracer.analysis.callers import blamed_frame, caller_index, function_key, is_wrapper, site_key
from tracer.analysis.finding import Cause, Finding
from tracer.analysis.grouping import components
from tracer.capture.model.heap import Holder, Root, RootKind
from tracer.capture.model.stacks import Frame, Language

# A loss from before the trace is a finding by itself if it is this large, and this much.
_LEAST_OLD_LOSS, _LEAST_OLD_SHARE = 2**20, 0.01
# Growth in traced blocks is counted to the byte, so less of it matters than in a whole process.
_LEAST_SHARE, _SAMPLING_ERRORS = 0.001, 3
# A function that adds less than this share of one holder's growth is no cause of its own.
_MINOR_SHARE = 0.2
_NEAR_FRAMES = 8


def lost_findings(holders: Sequence[Holder], private: int) -> Iterator[Finding]:
    lost = [each for each in holders if each.lost_count]
    sites = {id(each): _site(each) for each in lost}
    for members in _merged(lost, lambda each: each.lost_with, lambda each: sites[id(each)]):
        new = [each for each in members if not each.is_old]
        earlier = sum(each.bytes for each in members if each.is_old)
        if not new and earlier < max(_LEAST_OLD_LOSS, _LEAST_OLD_SHARE * private):
            continue
        shown = sorted(new or members, key=lambda e: (e.indirect_bytes or 0) - (e.lost_bytes or 0))
        lead, caller = shown[0], blamed_frame(shown[0])
        site = sites[id(lead)]
        yield Finding(
            Cause.LOST,
            lead.pid,
            sum(each.lost_bytes or 0 for each in shown),
            sum(each.lost_count or 0 for each in shown if each is lead or sites[id(each)] == site),
            next(
                (each.type for each in (lead, *members) if each.type and sites[id(each)] == site),
                None,
            ),
            lead.is_cycle,
            bytes_per_hour=sum(map(_lost_rate, new)) or None,
            change=sum(each.touched(each.lost_bytes or 0) for each in new),
            earlier_bytes=earlier if new else 0,
            is_old=not new,
            holders=tuple(shown),
            caller=caller,
        )


def growing_findings(holders: Sequence[Holder]) -> Iterator[Finding]:
    """Also yields those that are too small to matter: `matters` tells."""
    earlier: Counter[int] = Counter()
    for each in holders:
        earlier[id(each.stack)] += each.bytes * (each.is_old and not each.lost_count)
    growing = [each for each in holders if each.keeps_more and each.added_bytes]
    for members in _with_minor(_merged(growing, lambda each: each.grows_with, _function)):
        by_function = _responsibility(members)
        members.sort(key=lambda each: (-by_function[_function(each)], -each.added_bytes))
        lead, size = members[0], sum(each.added_bytes for each in members)
        root = lead.held_by if lead.held_by and is_telling(lead.held_by) else None
        yield Finding(
            Cause.GROWING,
            lead.pid,
            size,
            sum(map(_added_count, members)),
            lead.type,
            bytes_per_hour=sum(map(_kept_rate, members)) or None,
            change=size,
            earlier_bytes=sum(earlier[id(e.stack)] for e in members if _is_mostly_new(e)),
            holders=tuple(members),
            caller=_caller(lead),
            held_by=root,
        )


def matters(finding: Finding, private: int) -> bool:
    error = sum((each.error_bytes or 0) ** 2 for each in finding.holders) ** 0.5
    # A Go stack's error is that of all that it holds. What it held all along adds no noise.
    share = finding.bytes / max(1, sum(each.bytes for each in finding.holders))
    noise = _SAMPLING_ERRORS * error * min(1, share) ** 0.5
    return finding.bytes >= max(LEAST_GROWTH, _LEAST_SHARE * private, noise)


def is_telling(root: Root) -> bool:
    """Whether it says more than that something has a pointer."""
    return root.kind not in (RootKind.OTHER_MEMORY, RootKind.REGISTER, RootKind.CHANGING)


def _merged(holders: Sequence[Holder], *keys: Callable[[Holder], Hashable]) -> list[list[Holder]]:
    """Joins the holders that have any key in common. A key that is false joins nothing."""
    firsts: dict[Hashable, int] = {}
    pairs = [
        (at, firsts.setdefault((number, key), at))
        for number, key_of in enumerate(keys)
        for at, each in enumerate(holders)
        if (key := key_of(each))
    ]
    sets: dict[int, list[Holder]] = defaultdict(list)
    for leader, each in zip(components(len(holders), pairs), holders, strict=True):
        sets[leader].append(each)
    return list(sets.values())


def _with_minor(sets: list[list[Holder]]) -> Iterator[list[Holder]]:
    """Joins the small sets that one variable keeps: with the largest, if they are less than it."""
    by_root: dict[Root | None, list[tuple[int, list[Holder]]]] = defaultdict(list)
    for members in sets:
        root = max(members, key=lambda each: each.added_bytes).held_by
        size = sum(each.added_bytes for each in members)
        by_root[root if root and is_telling(root) else None].append((size, members))
    for root, sized in by_root.items():
        sized.sort(key=lambda each: -each[0])
        least = _MINOR_SHARE * sum(size for size, _ in sized)
        # With no holder to go by, only what would otherwise go unreported is joined.
        least = least if root else min(least, LEAST_GROWTH)
        major = [members for size, members in sized if size >= least]
        minor = [each for size, members in sized if size < least for each in members]
        if root and major and sum(each.added_bytes for each in minor) < sized[0][0]:
            major[0], minor = major[0] + minor, []
        yield from filter(None, (*major, minor))


def _responsibility(members: Sequence[Holder]) -> Counter[Hashable]:
    """Returns the bytes of each function, with those of the parts that it has others make.

    Whoever makes an object and stores it is to blame, and not the constructor that it calls.
    """
    sizes: Counter[Hashable] = Counter()
    makers = {(each.grows_with, _function(each)) for each in members if each.grows_with}
    for each in members:
        at = caller_index(each.stack, each.wrappers)
        above = {function_key(frame) for frame in each.stack.frames[at + 1 : at + _NEAR_FRAMES]}
        callers = (name for name in above - {"main"} if (each.grows_with, name) in makers)
        for name in {_function(each), *callers}:
            sizes[name] += each.added_bytes
    return sizes


def _caller(holder: Holder) -> Frame | None:
    """A stack that is all Go's runtime has no frame to blame."""
    frame = blamed_frame(holder)
    return None if frame and frame.language == Language.GO and is_wrapper(frame) else frame


def _is_mostly_new(holder: Holder) -> bool:
    return bool(holder.stack.frames) and 2 * holder.replaced_bytes < holder.bytes


def _site(holder: Holder) -> Hashable:
    """A stack that has only lost what hangs from other blocks is no cause of a leak."""
    frame = blamed_frame(holder)
    is_cause = holder.is_old or holder.indirect_bytes != holder.lost_bytes or not holder.lost_with
    return site_key(frame) if frame and is_cause else None


def _function(holder: Holder) -> Hashable:
    frame = blamed_frame(holder)
    return frame and function_key(frame)


def _added_count(holder: Holder) -> int:
    kept = holder.count - (holder.lost_count or 0)
    size = holder.bytes - (holder.lost_bytes or 0)
    added = size - holder.replaced_bytes if holder.growth_bytes is None else holder.added_bytes
    return max(1, round(kept * added / max(1, size)))


def _lost_rate(holder: Holder) -> int:
    """An older capture has one rate for all that a stack holds."""
    is_all = holder.lost_count == holder.count and not holder.kept_grows
    return holder.lost_per_hour or (holder.bytes_per_hour or 0) * is_all


def _kept_rate(holder: Holder) -> int:
    return max(0, (holder.bytes_per_hour or 0) - (holder.lost_per_hour or 0))

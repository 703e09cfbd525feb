"""Finds a program's own allocation wrappers, from what their callers do with the blocks.

A wrapper takes its size from its caller, and has no say in what becomes of the block. So two of
its callers ask for different sizes, and their blocks have different fates. A function that loses
or keeps a copy of whatever it is given has only the first of those signs.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tracer.analysis.callers import first_own_index, function_key, site_key
from tracer.capture.model.stacks import Stack

_MOST_LAYERS = 6
# One wrapper may be all that calls another, so the callers' callers are compared too.
_DEPTHS = (1, 2)
_MOST_CALLERS = 200
# Where all is lost, this many callers with a fixed size each are enough.
_LEAST_FIXED_SIZES = 3


@dataclass(frozen=True, slots=True)
class Use:
    """The blocks that one stack has made."""

    stack: Stack
    smallest: int
    largest: int
    # None if nothing is wrong with them. Else it is equal for blocks that fare alike.
    fate: Hashable | None = None
    is_lost: bool = False


@dataclass
class _Caller:
    smallest: int = 2**64
    largest: int = 0
    fates: set[Hashable] = field(default_factory=set)


def find_wrappers(uses: Sequence[Use]) -> frozenset[str]:
    """Returns those that lie on the way to a fault."""
    found: set[str] = set()
    pending = [each for each in uses if each.smallest <= each.largest]
    settled: dict[tuple[str, int], list[tuple[Use, int]]] = defaultdict(list)
    for _ in range(_MOST_LAYERS):
        touched = set()
        for use in pending:
            if (at := first_own_index(use.stack, found)) is not None:
                touched.add(site := site_key(use.stack.frames[at]))
                settled[site].append((use, at))
        new = {site[0] for site in touched if _is_wrapper(settled[site])}
        found |= new
        gone = [site for site in settled if site[0] in new]
        pending = [use for site in gone for use, _ in settled.pop(site)]
    return frozenset(found)


def _is_wrapper(calls: Sequence[tuple[Use, int]]) -> bool:
    """Each use comes with the index of its frame at this call site."""
    if len(calls) < 2 or all(use.fate is None for use, _ in calls):
        return False
    for depth in _DEPTHS:
        callers: dict[Hashable, _Caller] = defaultdict(_Caller)
        for use, at in calls:
            above = use.stack.frames[at + 1 : at + 1 + depth]
            caller = callers[tuple(map(function_key, above))]
            caller.smallest = min(caller.smallest, use.smallest)
            caller.largest = max(caller.largest, use.largest)
            caller.fates |= {use.fate} - {None}
        if len(callers) > 1:
            return _fare_differently(list(callers.values())) or _choose_sizes(calls, callers)
    return False


def _fare_differently(callers: Sequence[_Caller]) -> bool:
    faulty = [each for each in callers if each.fates][:_MOST_CALLERS]
    return any(
        not one.fates & other.fates
        and (one.largest < other.smallest or other.largest < one.smallest)
        for one, other in itertools.product(faulty, callers)
    )


def _choose_sizes(calls: Sequence[tuple[Use, int]], callers: dict[Hashable, _Caller]) -> bool:
    fixed = {each.largest for each in callers.values() if each.smallest == each.largest}
    # Under strdup, a caller's fixed size is only the length of its text.
    calls_allocator = all(at == 0 and use.is_lost for use, at in calls)
    return calls_allocator and len(fixed) >= _LEAST_FIXED_SIZES

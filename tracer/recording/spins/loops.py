"""Finds the repeating cycle in a thread's last calls, and judges whether it gets anywhere."""

import errno
from collections.abc import Hashable, Sequence

from tracer.abi import const
from tracer.recording.syscalls.record import RawCall
from tracer.recording.syscalls.table import prototype_of

MAX_CYCLE = 16
_MIN_REPEATS = 3
_WRITES = {"write", "writev", "sendto", "sendmsg"}
# A loop that meets one of these and only logs it is still going nowhere.
_LASTING_ERRORS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBADF, errno.ENOSPC}
# Their time-out runs down from one round to the next.
_TIMED = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}


def shortest_period(items: Sequence[Hashable]) -> int | None:
    """The length of the shortest cycle that the whole sequence repeats."""
    for length in range(1, min(MAX_CYCLE, len(items) // _MIN_REPEATS) + 1):
        if items[length:] == items[:-length]:
            return length
    return None


def cycle_without_progress(calls: Sequence[RawCall]) -> list[RawCall] | None:
    """Returns one round of the calls, if they form a cycle that makes no progress."""
    length = shortest_period([_identity(call) for call in calls])
    if length is None:
        return None
    cycle = list(calls[-length:])
    only_logs = any(call.error in _LASTING_ERRORS for call in cycle)
    if any(_makes_progress(each) and not (only_logs and each.name in _WRITES) for each in cycle):
        return None
    # The same loop is shown the same way, wherever in it the history ended.
    rounds = [cycle[at:] + cycle[:at] for at in range(length)]
    return min(rounds, key=lambda each: [(call.name, call.arguments[0]) for call in each])


def _makes_progress(call: RawCall) -> bool:
    least = prototype_of(call.name).progress_from
    return least is not None and not call.error and call.result >= least


def _identity(call: RawCall) -> Hashable:
    """What must be equal in each round. A walk over many files or offsets is no cycle."""
    count = len(prototype_of(call.name).arguments)
    arguments = [
        each for at, each in enumerate(call.arguments[:count]) if at != _TIMED.get(call.name)
    ]
    paths = [
        call.item(slot, const.ITEM_BEFORE)
        for slot, argument in enumerate(prototype_of(call.name).arguments)
        if argument.fetch == const.FETCH_STRING
    ]
    return call.name, *arguments, *paths, call.error

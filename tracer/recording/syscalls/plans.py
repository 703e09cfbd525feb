"""Tells the recorder which calls to record, and what to save of each."""

import difflib
from collections.abc import Collection, Iterable

from tracer.abi import const, struct
from tracer.arch.cpu import CALL_NAMES, SYSTEM_CALLS
from tracer.recording.syscalls.table import CLASSES, PROTOTYPES, prototype_of

_ALIASES = {"net": "network", "socket": "network", "descriptor": "desc"}
# Stands for the calls that have no name yet.
_UNNAMED = ""


def choose_calls(expressions: Iterable[str]) -> set[str]:
    """Reads lists such as `openat,%network` and `!futex`, with or without strace's `trace=`."""
    everything = {*SYSTEM_CALLS, _UNNAMED}
    chosen: set[str] | None = None
    for expression in expressions:
        text = expression.lower().strip().removeprefix("trace=")
        words = text.removeprefix("!").split(",")
        names = {name for word in words for name in _expand(word.strip(), everything)}
        if text.startswith("!"):
            chosen = (everything if chosen is None else chosen) - names
        else:
            chosen = (chosen or set()) | names
    return everything if chosen is None else chosen


def build_plans(chosen: Collection[str], *, payloads: bool) -> bytes:
    """A struct plan for each call number."""
    plans = (struct.plan * const.MAX_CALL_NUMBER)()
    for number, plan in enumerate(plans):
        name = CALL_NAMES.get(number, _UNNAMED)
        prototype = prototype_of(name)
        plan.is_skipped = name not in chosen
        plan.returns_descriptor = prototype.result == "fd"
        for slot, each in enumerate(() if plan.is_skipped else prototype.arguments):
            fetch = each.fetch if payloads or each.discreet_fetch is None else each.discreet_fetch
            if fetch:
                count = const.NO_ARGUMENT if each.count_after is None else slot + each.count_after
                plan.arguments[slot] = struct.fetch(fetch, count, each.unit, size=each.size)
    return bytes(plans)


def _expand(word: str, everything: set[str]) -> set[str]:
    if word in SYSTEM_CALLS:
        return {word}
    group = word.removeprefix("%")
    group = _ALIASES.get(group, group)
    if group == "all":
        return everything
    if group in CLASSES:
        return {name for name, prototype in PROTOTYPES.items() if group in prototype.classes}
    near = difflib.get_close_matches(word, SYSTEM_CALLS, n=3)
    raise ValueError(
        f"{word!r} is neither a system call nor a class ({', '.join(CLASSES)})."
        + (f" Near names: {', '.join(near)}." if near else "")
    )

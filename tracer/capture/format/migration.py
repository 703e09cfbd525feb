"""Turns a capture of format 1 into one of format 2, as plain JSON values.

Format 1 stored English where format 2 has enums. The phrases here are those that release 0.1.0
wrote, so they never change. A value of the wrong type is left for the decoder to refuse.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from tracer.capture.format.codec import Malformed, member
from tracer.capture.model.stacks import ANONYMOUS_CODE, SIGNAL_FRAME
from tracer.units import parse_size

Upgrade = Callable[[str], Any]

_ROOTS = {
    r"a register": "register",
    r"epoll or a timer, in the kernel": "epoll",
    r"the global (?P<symbol>.*) in (?P<module>.*)": "global",
    r"a global at \+(?P<offset>0x[0-9a-f]{1,16}) in (?P<module>.*)": "global",
    r"the stack of thread (?P<tid>[1-9][0-9]{0,9})": "stack",
    r"a thread-local variable of thread (?P<tid>[1-9][0-9]{0,9})": "thread-local",
    r"a mapping of (?P<module>.*)": "mapped-file",
    r"memory from before the trace, or not from the allocator": "other-memory",
}
_WAITS = {
    r"(?P<call>\w*)": "child",
    r"(?P<call>\w*) on its pipe": "pipe",
    r"(?P<call>\w*), between calls of wait4": "polling",
}
_ALLOCATORS = {r"a pool in (?P<module>.*)": "pool", r"(?P<name>.*?) in (?P<module>.*)": "library"}
_ENDINGS = {
    r"exited(?: with status (?P<status>0|[1-9][0-9]{0,9}))?": "",
    r"was killed by (?P<signal>.*)": "",
}
_PROCESSES = {r"(?P<name>.*) \((?P<pid>[1-9][0-9]{0,9})\)": ""}
_NUMBERS = ("offset", "tid", "status", "pid")
_GO_PROFILE = re.compile(
    r"Go's heap profile \(as of its last collection, sampled every ([^)]*)\)(?:, )?"
)
_PLACES = {
    "past the end of a mapped file": "past-end-of-file",
    "mapped with no access": "no-access",
}


def upgrade_from_1(tables: Any) -> None:
    """Changes the second line of a capture file in place."""
    for frame in _objects(tables, "frames"):
        # Only Go's own table gave a frame a name and no symbol.
        if frame.get("function") not in (None, SIGNAL_FRAME) and not frame.get("symbol"):
            frame["language"] = "go"
        elif frame.get("module") == ANONYMOUS_CODE:
            frame["language"] = "jit"
    _change(_objects(tables, "capture", "run"), "notes", _verbatim)
    _change(_objects(tables, "capture", "run", "processes"), "ending", _parser(_ENDINGS))
    _change(_objects(tables, "capture"), "busy", _parser(_PROCESSES))
    _change(_objects(tables, "capture", "holders"), "held_by", _parser(_ROOTS))

    activities = _objects(tables, "capture", "activity")
    _change(activities, "not_scanned", _verbatim)
    _change(activities, "go_problem", _verbatim)
    _change(activities, "allocator", _allocators)
    _rename(activities, "allocator", "allocators")

    for findings in ("crashes", "spins"):
        _rename(_objects(tables, "capture", findings), "birth", "ancestry")
        _change(_objects(tables, "capture", findings, "fault"), "place", _place)
    for waiter in _objects(tables, "capture", "spins", "waiters"):
        waiter |= _parser(_WAITS)(member(waiter, "how", str))


def _objects(value: Any, *path: str) -> list[dict[str, Any]]:
    """Returns the objects at a path of members, each of which may hold one object or a list."""
    found = [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
    ]
    if not path:
        return found
    return [inner for each in found for inner in _objects(each.get(path[0]), *path[1:])]


def _change(objects: list[dict[str, Any]], name: str, upgrade: Upgrade) -> None:
    """Upgrades a member that is a phrase, or a list of phrases."""
    for each in objects:
        if isinstance(value := each.get(name), str):
            each[name] = upgrade(value)
        elif isinstance(value, list):
            each[name] = [upgrade(item) if isinstance(item, str) else item for item in value]


def _rename(objects: list[dict[str, Any]], old: str, new: str) -> None:
    for each in objects:
        each[new] = each.pop(old, None)


def _parser(kinds: dict[str, str]) -> Upgrade:
    """Returns a reader of phrases. The named groups of the one that matches become members."""

    @functools.cache
    def parse(phrase: str) -> Any:
        for pattern, kind in kinds.items():
            if found := re.fullmatch(pattern, phrase, re.DOTALL):
                groups = ((k, v) for k, v in found.groupdict().items() if v is not None)
                return {"kind": kind} | {k: int(v, 0) if k in _NUMBERS else v for k, v in groups}
        raise Malformed(f"{phrase!r} is no phrase of format 1")

    return parse


def _verbatim(phrase: str) -> Any:
    return {"kind": "verbatim", "name": phrase}


def _place(phrase: str) -> str:
    return _PLACES.get(phrase, phrase.replace(" ", "-"))


def _allocators(phrase: str) -> Any:
    found = []
    if go := _GO_PROFILE.match(phrase):
        try:
            found.append({"kind": "go-profile", "sample": parse_size(go[1])})
        except ValueError as error:
            raise Malformed(error) from None
        phrase = phrase[go.end() :]
    # A file's name may have a comma too, but no allocator's name follows that.
    parts = re.split(r", (?=(?:a pool|[^ ,]+) in )", phrase) if phrase else []
    return [*found, *map(_parser(_ALLOCATORS), parts)]

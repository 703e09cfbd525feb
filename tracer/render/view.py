"""How much of a capture the reader wants to see, and in what order."""

from collections.abc import Iterable
from dataclasses import dataclass

from tracer.capture.heap import Holder


@dataclass(frozen=True)
class View:
    top: int = 10
    sort: str = "size"
    # For `syscalls`: whether to show the table of calls, and the calls themselves.
    summary: bool = False
    calls: bool = False


def ranked(holders: Iterable[Holder], view: View) -> list[Holder]:
    if view.sort == "count":
        return sorted(holders, key=lambda holder: (-holder.count, -holder.bytes))
    return sorted(holders, key=lambda holder: (-holder.bytes, -holder.count))

"""How much of a capture the reader wants to see, and in what order."""

from collections.abc import Iterable
from dataclasses import dataclass

from tracer.capture.model.heap import Holder, Source, Verdict

_TOP = 10
_VERDICTS = list(Verdict)


@dataclass(frozen=True)
class View:
    """The options that shape a report."""

    # How many stacks the user has asked for. Else a report has those that its findings need.
    listed: int | None = None
    sort: str = "size"
    # For `syscalls`: whether to show the table of calls, and the calls themselves.
    summary: bool = False
    calls: bool = False
    # Whether there is a capture file, which the reader may pass on.
    is_saved: bool = False

    @property
    def top(self) -> int:
        return self.listed or _TOP


def ranked(holders: Iterable[Holder], view: View) -> list[Holder]:
    """Puts the holders in the report's order.

    Lost memory comes first, then what grows. Mappings come after the heap.
    """

    def key(holder: Holder) -> tuple[bool, int, int, int]:
        size, count = holder.lost_bytes or holder.weight, holder.lost_count or holder.count
        first, second = (count, size) if view.sort == "count" else (size, count)
        is_mapping = holder.source == Source.MMAP
        rank = 0 if is_mapping or holder.unproven_count else _VERDICTS.index(holder.verdict)
        return is_mapping, rank, -first, -second

    return sorted(holders, key=key)

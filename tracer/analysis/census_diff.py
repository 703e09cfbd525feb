"""What changed between two censuses, by type and by holder."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tracer.analysis.diff import Diff
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.census import CensusCapture, Group


@dataclass(frozen=True)
class GroupChange:
    """The blocks of one type, of one holder or of both, in two censuses."""

    type: BlockType | None
    holder: str | None
    old_bytes: int
    old_count: int
    new_bytes: int
    new_count: int


@dataclass(frozen=True)
class CensusDiff:
    """Each list has the greatest change first."""

    # The bytes of all blocks in use.
    whole: Diff
    types: list[GroupChange]
    holders: list[GroupChange]
    # By holder and type together.
    pairs: list[GroupChange]

    def amount(self, change: GroupChange) -> float:
        return self.whole.between(change.old_bytes, change.new_bytes)

    def number(self, change: GroupChange) -> float:
        return self.whole.between(change.old_count, change.new_count)


def compare_censuses(
    old: CensusCapture, new: CensusCapture, per: tuple[float, float] | None
) -> CensusDiff:
    old_bytes, new_bytes = (sum(group.bytes for group in each.groups) for each in (old, new))
    whole = Diff(old.run, new.run, old_bytes, new_bytes, per, [])

    def changes(
        key_of: Callable[[Group], tuple[BlockType | None, str | None]],
    ) -> list[GroupChange]:
        sums: dict[tuple[BlockType | None, str | None], list[int]] = defaultdict(lambda: [0] * 4)
        for at, capture in ((0, old), (2, new)):
            for each in capture.groups:
                sums[key_of(each)][at] += each.bytes
                sums[key_of(each)][at + 1] += each.count
        found = (GroupChange(*key, *figures) for key, figures in sums.items())
        return sorted(found, key=lambda each: -abs(whole.between(each.old_bytes, each.new_bytes)))

    return CensusDiff(
        whole,
        changes(lambda each: (each.type, None)),
        changes(lambda each: (None, _holder(each))),
        changes(lambda each: (each.type, _holder(each))),
    )


def _holder(group: Group) -> str:
    """A thread has another id in each run, so all threads count as one holder."""
    if not group.holder:
        return f"[{group.fate}]"
    return "[threads]" if group.holder.tid else group.holder.name

"""A census's groups, added up by type, by holder and by loss; and the findings among those."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tracer.analysis.finding import Cause, Finding, is_fragmented
from tracer.capture.model.account import PartKind
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.census import CensusCapture, Fate, Group
from tracer.capture.model.heap import Root

_MOST_PARTS = 100


@dataclass(frozen=True)
class Total[Key]:
    """Some groups that have something in common."""

    key: Key
    groups: Sequence[Group]

    @functools.cached_property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.groups)

    @functools.cached_property
    def count(self) -> int:
        return sum(each.count for each in self.groups)

    @functools.cached_property
    def resident(self) -> int:
        return sum(each.resident for each in self.groups)

    @property
    def usual_size(self) -> int:
        return max(self.groups, key=lambda each: each.count).size

    def of(self, *fates: Fate) -> Total[Key]:
        return Total(self.key, [each for each in self.groups if each.fate in fates])


def totals[Key](groups: Iterable[Group], key_of: Callable[[Group], Key]) -> list[Total[Key]]:
    """Returns them with the one that takes the most memory first."""
    members: dict[Key, list[Group]] = defaultdict(list)
    for each in groups:
        members[key_of(each)].append(each)
    found = itertools.starmap(Total, members.items())
    return sorted(found, key=lambda each: (-each.resident, -each.bytes))


def by_type(groups: Iterable[Group]) -> list[Total[BlockType]]:
    return totals(groups, lambda each: each.type)


def by_owning_type(groups: Sequence[Group]) -> list[Total[BlockType]]:
    """Puts buffers and the like with the objects that point to them, if each object has a few."""
    counts = {each.key: each.count for each in by_type(groups)}

    def owner(group: Group) -> BlockType:
        named = (each for each in (group.type, *reversed(group.path)) if each.is_object)
        kind = next(named, group.type)
        objects = counts.get(kind, 0)
        return kind if objects > 1 and group.count <= objects * _MOST_PARTS else group.type

    return totals(groups, owner)


def by_holder(groups: Iterable[Group]) -> list[Total[Root]]:
    found = totals(groups, lambda each: each.holder)
    return [Total(each.key, each.groups) for each in found if each.key]


def by_loss(groups: Iterable[Group], fate: Fate = Fate.LOST) -> list[Total[BlockType]]:
    """Puts what was lost indirectly with the type of the block that points to it."""
    return totals(
        (each for each in groups if each.fate == fate), lambda each: (*each.path, each.type)[0]
    )


def groups_by_pid(capture: CensusCapture) -> dict[int, list[Group]]:
    found: dict[int, list[Group]] = {each.pid: [] for each in capture.censuses}
    for each in capture.groups:
        found[each.pid].append(each)
    return found


def census_findings(capture: CensusCapture) -> list[Finding]:
    """Returns them with damage first, and then by their size."""
    found, groups = [], groups_by_pid(capture)
    for census in capture.censuses:
        pid, damage = census.pid, census.walk.damage if census.walk else ()
        found += [Finding(Cause.CORRUPT, pid, address=each.address) for each in damage]
        for loss in by_loss(groups[pid]):
            is_cycle = any(each.is_cycle for each in loss.groups)
            found.append(Finding(Cause.LOST, pid, loss.bytes, loss.count, loss.key, is_cycle))
        if is_fragmented(census.account):
            found.append(Finding(Cause.FRAGMENTATION, pid, census.account.bytes_of(PartKind.FREE)))
    return sorted(found, key=lambda each: (each.cause != Cause.CORRUPT, -each.bytes))

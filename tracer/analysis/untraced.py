"""Holders for the blocks that no probe saw: older ones, and those from after the probes came off.

Such a block has no stack. It is tied to the traced stack that makes blocks of its type and size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracer.analysis.accounting import AccountHistory
from tracer.analysis.grouping import Grouping, usual
from tracer.analysis.reading import Reading, Survey
from tracer.analysis.turnover import NewBlocks
from tracer.arrays import Flags, Records, index_in
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.heap import Holder, Source
from tracer.capture.model.stacks import Stack

_MOST_HOLDERS = 50
# Lost blocks of no known type are told apart by their size, if that size is this much of the loss.
_LEAST_SHARE_OF_A_SIZE = 0.1
_SIZE_BITS = 40
_NO_STACK = Stack(())


def older_holders(reading: Reading, traced: Sequence[Holder]) -> list[Holder]:
    """Returns what was lost or kept before the trace."""
    if not (survey := reading.survey) or not survey.is_old.any():
        return []
    ties = _Ties(reading, survey, traced)
    return [*ties.lost(survey.is_old), *ties.kept(survey.is_old)]


def later_holders(
    reading: Reading, traced: Sequence[Holder], history: AccountHistory
) -> list[Holder]:
    """Returns what came during a trace whose probes were taken off, by a census at its end."""
    if not ((survey := reading.survey) and history.first and history.first.is_whole):
        return []
    ties, is_new = _Ties(reading, survey, traced), ~survey.is_old
    found = [*ties.lost(is_new), *ties.kept(is_new, history)]
    if not ((growth := history.private) and growth.is_ongoing):
        return [replace(each, is_growing=False) for each in found]
    hours = (history.times[-1] - history.times[0]) / 3600
    for at, each in enumerate(found):
        size = each.lost_bytes or each.added_bytes * each.is_growing
        rate = round(min(size / hours, growth.bytes_per_hour or 0)) or None
        found[at] = replace(
            each, bytes_per_hour=rate, lost_per_hour=rate if each.lost_count else None
        )
    return found


def with_first_touches(later: Sequence[Holder], faults: Sequence[Holder]) -> list[Holder]:
    """Adds what page faults tell, and counts no memory twice.

    If the census has a cause, they only lend it a stack where it has none.
    """
    at_fault = [each for each in later if each.is_growing or each.lost_count]
    lead = max(at_fault, key=lambda each: each.lost_bytes or each.added_bytes, default=None)
    size = lead.lost_bytes or lead.added_bytes if lead else 0
    if not lead or 2 * size < sum(each.added_bytes for each in faults):
        return [*later, *faults]
    toucher = max(faults, key=lambda each: each.added_bytes, default=None)
    if lead.stack.frames or not toucher or 2 * toucher.added_bytes < size:
        return list(later)
    lent = replace(lead, stack=toucher.stack, is_first_touch=True)
    return [lent if each is lead else each for each in later]


class _Ties:
    """Finds the traced stack for the other blocks of a survey."""

    def __init__(self, reading: Reading, survey: Survey, traced: Sequence[Holder]) -> None:
        self._reading, self._survey = reading, survey
        grouping, blocks = Grouping(reading, reading.blocks.origin), reading.blocks
        self._stacks = grouping.groups
        self._wrappers = {id(each.stack): each.wrappers for each in traced}
        # Once the probes are off, another block may have taken a traced one's place.
        nodes, is_node = index_in(survey.starts, blocks.address)
        spare = survey.sizes[nodes[is_node]] - blocks.size[is_node]
        is_node[is_node] = spare < np.maximum(40, np.minimum(blocks.size[is_node] // 16, 4096))
        self._nodes, self._groups = nodes[is_node], grouping.of_item[is_node]

    def lost(self, chosen: Flags) -> Iterator[Holder]:
        """Each directly lost block goes with all that hangs from it."""
        survey = self._survey
        nodes = np.flatnonzero(chosen & survey.is_lost)
        leaders = survey.parents[nodes]
        is_leader = survey.is_lost[self._nodes] & (survey.parents[self._nodes] == self._nodes)
        ties = self._lookup(is_leader, leaders)
        # A class is evidence enough, also if the trace has only seen it being kept.
        is_object = np.array([each.is_object for each in survey.types])
        others = self._lookup(is_object[survey.type_numbers[self._nodes]], leaders)
        ties = np.where(ties < 0, others, ties)
        shapes, index = np.unique(self._shapes(leaders), return_inverse=True)
        totals = np.bincount(index, survey.sizes[nodes].astype(float))
        is_typed = shapes >> _SIZE_BITS > 0
        is_notable = ~is_typed & (totals >= _LEAST_SHARE_OF_A_SIZE * totals.sum())
        kinds = np.where(is_notable, shapes, shapes >> _SIZE_BITS << _SIZE_BITS)[index]
        keys, sets = np.unique(np.where(ties < 0, kinds, -1 - ties), return_inverse=True)
        is_direct = leaders == nodes
        direct = np.bincount(sets, survey.sizes[nodes] * is_direct, len(keys))
        cycles = usual(sets[is_direct], survey.is_cycle[nodes[is_direct]], len(keys))
        for at, holder in self._holders(nodes, sets, len(keys), ties, leaders):
            size = int(keys[at]) if 0 < keys[at] < 2**_SIZE_BITS else 0
            yield replace(
                holder,
                type=BlockType(size=size) if size else holder.type,
                lost_bytes=holder.bytes,
                lost_count=holder.count,
                indirect_bytes=holder.bytes - int(direct[at]),
                is_cycle=bool(cycles[at] > 0),
            )

    def kept(self, chosen: Flags, history: AccountHistory | None = None) -> Iterator[Holder]:
        """With a `history`, they are new blocks, and their turnover is told."""
        survey = self._survey
        nodes = np.flatnonzero(chosen & (survey.owners >= 0))
        owners = survey.owners[nodes].astype(np.int64)
        ties = self._lookup(survey.owners[self._nodes] >= 0, nodes)
        is_kept = survey.owners[self._nodes] >= 0
        usual_owners = usual(
            self._groups[is_kept], survey.owners[self._nodes[is_kept]], len(self._stacks) + 1
        )
        ties[usual_owners[ties] != owners] = -1
        sets, count = np.where(ties < 0, owners, len(survey.roots) + ties), len(survey.roots)
        roots, count = usual(sets, owners, count + len(self._stacks)), count + len(self._stacks)
        shares, may_grow = np.zeros(count), np.zeros(count, bool)
        if history:
            counts, is_lost = np.ones(len(nodes)), np.zeros(len(nodes), bool)
            new = NewBlocks(
                sets,
                count,
                survey.starts[nodes],
                survey.sizes[nodes],
                counts,
                is_lost,
                roots.clip(0),
            )
            shares, may_grow = history.turnover(new)
        for at, holder in self._holders(nodes, sets, count, ties, nodes):
            yield replace(
                holder,
                lost_bytes=0,
                lost_count=0,
                held_by=survey.roots[roots[at]],
                grows_with=-1 - int(roots[at]),
                is_growing=bool(may_grow[at]),
                replaced_bytes=round(holder.bytes * shares[at]),
            )

    def _holders(
        self, nodes: Records, sets: Records, count: int, ties: Records, typical: Records
    ) -> Iterator[tuple[int, Holder]]:
        """Yields the largest sets. Each has the usual type of its `typical` blocks."""
        survey, reading = self._survey, self._reading
        sizes = np.bincount(sets, survey.sizes[nodes].astype(float), count)
        counts, tie_of = np.bincount(sets, minlength=count), usual(sets, ties + 1, count) - 1
        numbers = usual(sets, survey.type_numbers[typical], count, 0)
        is_old = usual(sets, survey.is_old[nodes], count)
        for at in np.argsort(-sizes)[: min(_MOST_HOLDERS, np.count_nonzero(counts))].tolist():
            stack, name = self._stacks[tie_of[at]] if tie_of[at] >= 0 else (_NO_STACK, None)
            yield (
                at,
                Holder(
                    reading.pid,
                    stack,
                    int(sizes[at]),
                    int(counts[at]),
                    name,
                    Source.CENSUS,
                    type=survey.types[numbers[at]] if numbers[at] else None,
                    wrappers=self._wrappers.get(id(stack), ()),
                    is_old=bool(is_old[at]),
                ),
            )

    def _lookup(self, voters: Flags, nodes: Records) -> Records:
        """Returns the stack that made the most voters of each node's type and size, or -1."""
        shapes, index = np.unique(self._shapes(self._nodes[voters]), return_inverse=True)
        groups = np.append(usual(index, self._groups[voters], len(shapes)), -1)
        at, is_known = index_in(shapes, self._shapes(nodes))
        return np.asarray(groups[np.where(is_known, at, -1)])

    def _shapes(self, nodes: Records) -> Records:
        sizes = self._survey.sizes[nodes].astype(np.int64) % 2**_SIZE_BITS
        return np.asarray(self._survey.type_numbers[nodes].astype(np.int64) << _SIZE_BITS | sizes)

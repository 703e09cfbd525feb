"""What a scan tells about each stack: its type, its holder, and whose blocks it hangs from."""

from collections.abc import Sequence

import numpy as np

from tracer.analysis.grouping import Columns, Grouping, components, usual
from tracer.analysis.reading import Blocks, Survey
from tracer.arrays import Flags, index_in
from tracer.capture.model.heap import Root, RootKind


def structure_of(
    survey: Survey, grouping: Grouping, blocks: Blocks, is_lost: Flags, known: Columns
) -> Columns:
    count, (nodes, is_node) = len(grouping.groups), index_in(survey.starts, blocks.address)
    nodes, groups, is_lost = nodes[is_node], grouping.of_item[is_node], is_lost[is_node]
    group_of_node = np.full(len(survey.starts) + 1, -1, np.int64)
    group_of_node[nodes] = groups
    parents = group_of_node[np.where(survey.parents[nodes] < 0, -1, survey.parents[nodes])]
    parents = np.where(parents < 0, groups, parents)

    def joined(chosen: Flags, members: Flags) -> list[int]:
        above = usual(groups[chosen], parents[chosen], count)
        is_pair = members & (above >= 0) & members[above] & (above != np.arange(count))
        pairs = zip(np.flatnonzero(is_pair).tolist(), above[is_pair].tolist(), strict=True)
        return ((np.array(components(count, pairs)) + 1) * members).tolist()  # type: ignore[no-any-return]

    has_lost = np.bincount(groups[is_lost], minlength=count) > 0
    grows = np.array(known.get("kept_grows", known["is_growing"]), bool)
    # Of a stack that loses some, those are what the report is about.
    is_typical = is_lost == has_lost[groups]
    numbers = usual(groups[is_typical], survey.type_numbers[nodes[is_typical]], count, 0)
    is_direct = is_lost & (survey.parents[nodes] == nodes)
    found: Columns = {
        "type": [survey.types[each] if each else None for each in numbers.tolist()],
        "is_cycle": (
            usual(groups[is_direct], survey.is_cycle[nodes[is_direct]], count) > 0
        ).tolist(),
        "lost_with": joined(is_lost, has_lost),
        "grows_with": joined(~is_lost, grows),
    }
    return found


def with_globals(
    survey: Survey, grouping: Grouping, blocks: Blocks, nearest: Sequence[Root | None]
) -> list[Root | None]:
    """A thread's pointer may be nearer than the global that really keeps a stack's blocks."""
    nodes, is_kept = index_in(survey.starts, blocks.address)
    is_kept[is_kept] = survey.owners[nodes[is_kept]] >= 0
    owners = usual(grouping.of_item[is_kept], survey.owners[nodes[is_kept]], len(nearest))
    roots = (survey.roots[each] if each >= 0 else None for each in owners.tolist())
    return [
        root if root and root.kind == RootKind.GLOBAL else other
        for root, other in zip(roots, nearest, strict=True)
    ]

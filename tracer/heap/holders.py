"""Adds up outstanding blocks by the stack that allocated them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.capture.heap import Block, Holder
from tracer.heap.tables import Blocks, sum_by
from tracer.kernel.maps import Records
from tracer.stacks.collector import StackCollector


@dataclass(frozen=True)
class OriginNames:
    """What turns the key of an origin into a stack and a function."""

    keys: Records
    origins: Records
    stacks: StackCollector
    functions: Sequence[str]


def holders_of(
    pid: int, blocks: Blocks, names: OriginNames, now: int, *, listed: bool
) -> list[Holder]:
    keys, origin_of_block = np.unique(blocks.origin, return_inverse=True)
    described = dict(
        zip(names.keys.tolist(), names.origins[["stack", "function"]].tolist(), strict=True)
    )
    origins = [described.get(key, (0, None)) for key in keys.tolist()]
    stacks = names.stacks.named([names.stacks.raw(stack) for stack, _ in origins])

    # Walks that were finished later have ids of their own, and can turn out to be one stack.
    numbers: dict[tuple[int, int | None], int] = {}
    group_of_origin = [
        numbers.setdefault((id(stack), function), len(numbers))
        for stack, (_, function) in zip(stacks, origins, strict=True)
    ]
    groups = np.array(group_of_origin, np.int64)[origin_of_block]
    sizes = sum_by(groups, blocks.size, len(numbers)).tolist()
    counts = np.bincount(groups, minlength=len(numbers)).tolist()
    members: list[list[Block]] = [[] for _ in numbers] if listed else []
    if listed:
        ages = (now - blocks.time.astype(np.int64)) / 1e9
        columns = (groups.tolist(), blocks.address.tolist(), blocks.size.tolist(), ages.tolist())
        for group, address, size, age in sorted(zip(*columns, strict=True)):
            members[group].append(Block(address, size, round(age, 3)))

    by_identity = {id(stack): stack for stack in stacks}
    return [
        Holder(
            pid,
            by_identity[stack],
            sizes[group],
            counts[group],
            None if function is None else names.functions[function],
            blocks=tuple(members[group]) if listed else (),
        )
        for (stack, function), group in numbers.items()
    ]

"""The phrases that the reports of a census share."""

from collections.abc import Sequence
from dataclasses import replace

from tracer.analysis.census import Total, by_owning_type
from tracer.capture.model.account import PartKind, Walk
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.capture.model.census import Group
from tracer.capture.model.heap import Root, RootKind
from tracer.render.text import clip, join_words
from tracer.render.words import describe_root
from tracer.units import format_size

PARTS = {
    PartKind.USED: "blocks in use",
    PartKind.FREE: "free, and not returned by glibc",
    PartKind.GO_LIVE: "Go's live heap",
    PartKind.GO_IDLE: "Go's idle heap",
    PartKind.GO_STACKS: "goroutines' stacks",
    PartKind.GO_RUNTIME: "Go's runtime and globals",
    PartKind.STACKS: "threads' stacks",
    PartKind.ANONYMOUS: "other anonymous memory",
    PartKind.SHARED: "shared memory",
    PartKind.FILES: "mapped files",
    PartKind.SWAP: "swapped out",
}
_LONGEST_NAME = 60
# "Mostly" names up to this many types, until they make up this much.
_TYPES_NAMED, _MOST = 3, 0.75


def type_name(kind: BlockType) -> str:
    return clip(str(kind), _LONGEST_NAME) if kind.is_known else f"block of {block_size(kind.size)}"


def block_size(size: int) -> str:
    return f"{size:,} B" if size < 2**16 else format_size(size)


def blocks_of(kind: BlockType, count: float) -> str:
    """Returns a phrase such as "1,000 ClassAd" or "3 blocks of 24 B"."""
    number, plural = f"{count:,.0f}" if count >= 100 else f"{count:.3g}", "s" * (count != 1)
    if kind.kind in (TypeKind.UNKNOWN, TypeKind.TEXT):
        return f"{number} block{plural} of {kind if kind.is_known else block_size(kind.size)}"
    name = type_name(kind)
    is_noun = not kind.name or kind.kind == TypeKind.VECTOR
    return f"{number} {name}{plural * (is_noun and name.endswith(('node', 'buffer')))}"


def mostly(groups: Sequence[Group]) -> str:
    """Returns the main types, led by a word that says how much of the whole they are."""
    owners, named = by_owning_type(groups), list[str]()
    whole, share = sum(each.resident for each in owners), 0
    for each in owners[:_TYPES_NAMED]:
        if not named or share < _MOST * whole:
            named.append(with_parts(each))
            share += each.resident
    lead = "" if len(named) == len(owners) else "mostly " if 2 * share > whole else "among others "
    return lead + join_words(named)


def with_parts(total: Total[BlockType]) -> str:
    """Counts the blocks of the total's own type. The others are what those point to."""
    own = sum(each.count for each in total.groups if each.type == total.key)
    rest = " with what they point to" if own != 1 else " with what it points to"
    return blocks_of(total.key, own) + rest * (own < total.count)


def describe_holder(root: Root) -> str:
    if root.tid:
        return root.name
    if root.kind == RootKind.OTHER_MEMORY:
        return "memory outside glibc's heap"
    return describe_root(replace(root, symbol=root.symbol and clip(root.symbol, _LONGEST_NAME)))


def trimming(walk: Walk, free: int) -> str:
    trim = f"a call of malloc_trim(0) would give back {format_size(walk.trimmable_bytes)}"
    if 2 * walk.trimmable_bytes < free:
        trim = trim.replace("back", "back only") + ", since the rest lies between blocks in use"
    in_threads = sum(each.resident_free for each in walk.arenas[1:])
    return f"{trim}." + " MALLOC_ARENA_MAX=2 makes threads share their free space." * (
        len(walk.arenas) > 2 and 2 * in_threads > free
    )

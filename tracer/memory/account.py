"""Puts each resident byte of a process into one part of an account."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tracer.arrays import Span, Words, bytes_on, index_in, inside
from tracer.capture.model.account import Account, AccountPart, ArenaUse, PartKind, Walk
from tracer.capture.model.rss import MemoryKind
from tracer.memory.glibc.chunks import MAPPED_HEADER, Chunks, is_mapped
from tracer.memory.regions import Region
from tracer.process.image.memory import PAGE
from tracer.runtimes.go.spans import GoSpans

_KINDS = {
    MemoryKind.HEAP: PartKind.ANONYMOUS,
    MemoryKind.ANONYMOUS: PartKind.ANONYMOUS,
    MemoryKind.STACK: PartKind.ANONYMOUS,
    MemoryKind.SHARED: PartKind.SHARED,
    MemoryKind.FILE: PartKind.FILES,
    MemoryKind.SWAP: PartKind.SWAP,
}
_MAPPINGS_KEPT = 20
# malloc_trim leaves a free chunk's header and its four links.
_KEPT_BY_TRIM = 48


def account_of(
    regions: Sequence[Region],
    pages: Words,
    stacks: Sequence[Span],
    chunks: Chunks,
    go: GoSpans | None,
) -> Account:
    """`regions` has the kernel's figures, and `pages` are those that are resident."""
    is_heap = inside(pages, heap_spans(chunks))
    is_go = np.zeros(len(pages), bool)
    if go:
        spans = np.concatenate((go.objects, go.stacks, go.work))
        # Go reserves its heap 64 MiB at a time, and nothing else is mapped there.
        is_go = np.isin(pages >> np.uint64(26), spans >> np.uint64(26)) & ~is_heap
    is_stack = inside(pages, stacks) & ~is_heap & ~is_go
    parts: Counter[PartKind] = Counter()
    mappings, heap_bytes, go_bytes = [], 0, 0
    for each in regions:
        kind, size = _KINDS[each.kind], each.bytes
        if kind == PartKind.ANONYMOUS:
            own = slice(*pages.searchsorted(np.array([each.start, each.end], np.uint64)))
            in_heap = min(size, PAGE * int(is_heap[own].sum()))
            in_go = min(size - in_heap, PAGE * int(is_go[own].sum()))
            size, heap_bytes, go_bytes = (
                size - in_heap - in_go,
                heap_bytes + in_heap,
                go_bytes + in_go,
            )
            in_stacks = min(size, PAGE * int(is_stack[own].sum()))
            size, parts[PartKind.STACKS] = size - in_stacks, parts[PartKind.STACKS] + in_stacks
        kind = PartKind.GO_RUNTIME if go and kind == PartKind.ANONYMOUS else kind
        parts[kind] += size
        mappings += [AccountPart(kind, size, each.name, each.start)] * bool(size)
    parts[PartKind.FREE] = min(heap_bytes, int(bytes_on(pages, *_free_spans(chunks).T).sum()))
    parts[PartKind.USED] = heap_bytes - parts[PartKind.FREE]
    if go:
        live = np.minimum(bytes_on(pages, *go.objects.T), go.allocated.view(np.int64).clip(0))
        for kind, sizes in (
            (PartKind.GO_LIVE, live),
            (PartKind.GO_STACKS, bytes_on(pages, *go.stacks.T)),
            (PartKind.GO_RUNTIME, bytes_on(pages, *go.work.T)),
        ):
            size = min(go_bytes, max(0, int(sizes.sum())))
            parts[kind], go_bytes = parts[kind] + size, go_bytes - size
        parts[PartKind.GO_IDLE] = go_bytes
    return Account(
        tuple(AccountPart(kind, parts[kind]) for kind in PartKind if parts[kind]),
        tuple(sorted(mappings, key=lambda each: -each.bytes)[:_MAPPINGS_KEPT]),
    )


def walk_totals(chunks: Chunks, pages: Words) -> Walk:
    count = max(1, len(chunks.tops))
    used, free, resident = (np.zeros(count, np.int64) for _ in range(3))
    on_pages = bytes_on(pages, *chunks.free.T)
    for (start, end), arena in zip(chunks.walked.tolist(), chunks.walked_arenas, strict=True):
        own = slice(*chunks.free[:, 0].searchsorted(np.array([start, end], np.uint64)))
        size = int(np.diff(chunks.free[own]).sum())
        used[arena] += end - start - size
        free[arena] += size
        resident[arena] += on_pages[own].sum()
    if chunks.tops:
        starts, ends = np.array(chunks.tops, np.uint64).T
        free += (ends - starts).view(np.int64)
        resident += bytes_on(pages, starts, ends)
    is_cached = index_in(chunks.cached, chunks.free[:, 0])[1]
    return Walk(
        int(chunks.sizes.sum()) - MAPPED_HEADER * int(is_mapped(chunks.sizes).sum()),
        len(chunks.sizes),
        tuple(map(ArenaUse, used.tolist(), free.tolist(), resident.tolist(), strict=True)),
        int(np.diff(chunks.free[is_cached]).sum()),
        _trimmable(chunks.free[~is_cached], chunks.tops, pages),
        chunks.is_complete,
        chunks.damage,
    )


def _trimmable(free: Words, tops: Sequence[Span], pages: Words) -> int:
    """malloc_trim joins free neighbours, and gives back the whole pages inside each.

    Of the top chunks it trims only the main arena's.
    """
    spans = np.concatenate((free, np.array(tops, np.uint64).reshape(-1, 2)))
    starts, ends = spans[np.argsort(spans[:, 0], kind="stable")].T
    is_apart = starts[1:] != ends[:-1]
    starts, ends = (
        np.append(starts[:1], starts[1:][is_apart]),
        np.append(ends[:-1][is_apart], ends[-1:]),
    )
    mask = ~np.uint64(PAGE - 1)
    firsts, lasts = (starts + np.uint64(_KEPT_BY_TRIM + PAGE - 1)) & mask, ends & mask
    chosen = (firsts < lasts) & ~np.isin(ends, np.array([end for _, end in tops[1:]], np.uint64))
    return int(bytes_on(pages, firsts[chosen], lasts[chosen]).sum())


def _free_spans(chunks: Chunks) -> Words:
    return np.concatenate((chunks.free, np.array(chunks.tops, np.uint64).reshape(-1, 2)))


def heap_spans(chunks: Chunks) -> Words:
    """Returns spans that have the address of each page of the heap."""
    mapped = is_mapped(chunks.sizes)
    own = np.column_stack((chunks.starts[mapped], chunks.starts[mapped] + chunks.sizes[mapped]))
    spans = np.concatenate((chunks.walked, np.array(chunks.tops, np.uint64).reshape(-1, 2), own))
    spans[:, 0] &= ~np.uint64(PAGE - 1)
    return spans

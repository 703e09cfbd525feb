"""Go's heap by its spans (runtime/mheap.go). They are found by their shape, with no symbols."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Words, inside
from tracer.binary.go_code import is_go
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, PAGE_WORDS, Memory, gather_words, is_touched, words_at

_GO_PAGE = 8192
# In a struct mspan, in words: its start, then its number of pages.
_START = 3
# Further on stand divMul; allocCount, the class and the state; and elemsize. Where has changed.
_WORDS, _COUNT_PLACES = 18, range(10, 17)
_IN_USE, _MANUAL = 1, 2
_MOST_SPANS, _SAMPLE, _MOST_GLOBAL_BYTES = 2**24, 64, 2**26


@dataclass(frozen=True)
class GoSpans:
    """Rows of a start and an end."""

    # The spans of objects, with the bytes of those that each has allocated.
    objects: Words
    allocated: Words
    stacks: Words
    # The garbage collector's own buffers.
    work: Words


def find_spans(image: ProcessImage) -> GoSpans | None:
    """The global mheap_ has a slice of all spans, whose capacity is 8,192 or more."""
    memory, program = image.memory, image.objects[0].elf if image.objects else None
    # The program of a core may be missing, and so have no sections to tell by.
    if program and not is_go(program) and program.section(".text"):
        return None
    for words in _globals(image):
        tables, lengths, room = words[:-2], words[1:-1], words[2:]
        is_slice = (tables % PAGE == 0) & (tables > 0) & (lengths > 0) & (lengths <= room)
        for at in np.flatnonzero(is_slice & (room >= 8192) & (room <= _MOST_SPANS))[
            :_SAMPLE
        ].tolist():
            table, length = words[at : at + 2].tolist()
            # The first spans are of small objects. Those of large ones do not show the layout.
            first = min(length, _SAMPLE)
            if is_touched(memory, table) and (layout := _layout(_read(memory, table, first))):
                return _spans(_read(memory, table, length), layout)
    return None


def _globals(image: ProcessImage) -> Iterator[Words]:
    """Yields the anonymous memory after each file, which is its zeroed data."""
    for before, each in zip(image.mappings, image.mappings[1:], strict=False):
        is_data = each.inode or (before.inode and before.end == each.start)
        if is_data and "w" in each.permissions and each.size <= _MOST_GLOBAL_BYTES:
            pages = image.memory.pages[inside(image.memory.pages, [(each.start, each.end)])]
            yield image.memory.first_words(pages, PAGE_WORDS).reshape(-1)


def _read(memory: Memory, table: int, length: int) -> Words:
    """Returns the words of each span, one row a span."""
    spans = np.unique(words_at(memory, table, length))
    spans = spans[(spans % 8 == 0) & (spans < 2**ADDRESS_BITS)]
    return np.column_stack(
        [gather_words(memory, spans + np.uint64(8 * at)) for at in range(_WORDS)]
    )


def _layout(rows: Words) -> int:
    """Returns the word that has allocCount, or 0. divMul is 2**32 / elemsize, rounded up."""
    if (rows[:, _START] % _GO_PAGE).any():
        return 0
    for at in _COUNT_PLACES:
        sizes, factors = rows[:, at + 1], rows[:, at - 1] >> np.uint64(32)
        is_right = (
            (sizes >= 8) & (factors > 2**16) & (factors == (2**32 - 1) // np.maximum(sizes, 1) + 1)
        )
        if is_right.sum() > len(rows) // 8:
            return at
    return 0


def _spans(rows: Words, at: int) -> GoSpans:
    starts, sizes = rows[:, _START], rows[:, at + 1]
    spans = np.column_stack((starts, starts + rows[:, _START + 1] % 2**32 * _GO_PAGE))
    counts, states = rows[:, at] & np.uint64(0xFFFF), rows[:, at] >> np.uint64(24) & np.uint64(255)
    is_used, is_manual = states == _IN_USE, states == _MANUAL
    return GoSpans(
        spans[is_used],
        (counts * sizes)[is_used],
        spans[is_manual & (sizes > 0)],
        spans[is_manual & (sizes == 0)],
    )

"""Blocks that hold text."""

import functools
from collections.abc import Iterator

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import inside
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.pattern import Batch, Match, Pattern
from tracer.memory.reachability.extents import Extents
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage

_WORDS = 3
# Many numbers are a few letters and a zero.
_SHORTEST = 5
# By byte: whether it may stand in UTF-8 text. No such text has two leading bytes in a row.
_IS_TEXT = np.array([(32 <= n < 0xF5 and n != 127) or chr(n) in "\t\n\r" for n in range(256)])
_FIRST_LEAD, _FIRST_FOLLOWER = 0xC0, 0x80
_ONES, _SPACE_TO_HIGH, _HIGH_BITS = (np.uint64(n * 0x0101010101010101) for n in (1, 0x60, 0x80))


class Text(Pattern):
    """A block starts with 24 bytes of text, or is a shorter string in a small chunk."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        super().__init__(image, extents)
        self._is_text = self._flags()
        self._mapped = np.array([(each.start, each.end) for each in image.mappings], np.uint64)

    def observe(self, batch: Batch) -> None:
        first = batch.first_words
        letters = first.view(np.uint8)
        chosen = np.flatnonzero(_IS_TEXT.take(letters[_SHORTEST - 1 :: 8]) & (letters[::8] != 0))
        # A pointer may be six letters and two zeros.
        is_pointer = first[chosen] < 2**ADDRESS_BITS
        is_pointer[is_pointer] = inside(first[chosen[is_pointer]], self._mapped)
        chosen = chosen[~is_pointer]
        blocks, places = (each[chosen] for each in batch.starts)
        words = [batch.word(places, at) for at in range(_WORDS)]
        # Most text is plain ASCII, which can be told a word at a time.
        marks = functools.reduce(
            np.bitwise_and, ((w + _SPACE_TO_HIGH) & ~(w + _ONES) & ~w for w in words)
        )
        is_plain = marks & _HIGH_BITS == _HIGH_BITS
        self._is_text[blocks[is_plain]] = True
        blocks = blocks[~is_plain]
        rows = np.column_stack([each[~is_plain] for each in words]).view(np.uint8)
        is_text = _IS_TEXT.take(rows)
        if (rows >= _FIRST_FOLLOWER).any():
            is_follower = rows & _FIRST_LEAD == _FIRST_FOLLOWER
            is_text[:, 1:] &= ~is_follower[:, 1:] | (rows[:, :-1] >= _FIRST_FOLLOWER)
            is_text[:, :-1] &= (rows[:, :-1] < _FIRST_LEAD) | is_follower[:, 1:]
            is_text[:, 0] &= ~is_follower[:, 0]
        length, each = is_text.argmin(1), np.arange(len(rows))
        is_short = (length >= _SHORTEST) & (rows[each, length] == 0)
        is_short &= self._extents.sizes[blocks] <= 8 * _WORDS + 16
        self._is_text[blocks[is_short | is_text[each, length]]] = True

    def matches(self, graph: Graph) -> Iterator[Match]:
        yield BlockType(TypeKind.TEXT), self._is_text

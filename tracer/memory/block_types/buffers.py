"""The buffers of libstdc++'s strings, vectors and deques, by the members that describe them."""

from collections.abc import Iterator

import numpy as np

from tracer.arrays import Flags, Words
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.pattern import Batch, Match, Pattern, fits
from tracer.memory.reachability.extents import Extents, Indexes
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage

# A shorter string is kept in the object itself.
_LEAST_CAPACITY = 16
# Before GCC 5, a buffer starts with its length, its capacity and a count of references.
_OLD_HEADER_BYTES, _MOST_REFERENCES = 24, 2**20
_DEQUE_BYTES = range(257, 513)


class Buffers(Pattern):
    """A buffer is known by its owner, which has its size beside the pointer to it."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        super().__init__(image, extents)
        self._is_string, self._is_vector, self._is_index = (self._flags() for _ in range(3))
        # It starts with a pointer or no letter. A pointer and two sizes need not be a string.
        self._is_no_text, self._is_old_string = self._flags(), self._flags()

    def observe(self, batch: Batch) -> None:
        found, (second, third) = batch.to_starts, batch.after_pointers
        sizes, start = self._extents.sizes[found.targets], batch.word(found.places)
        # A string has its length and its capacity, which leaves out the final zero.
        is_string = (second <= third) & (third >= _LEAST_CAPACITY) & (third < sizes)
        self._mark(self._is_string, found.targets, is_string, third + np.uint64(1))
        # A vector has the ends of its elements and of its room.
        used, room = second - start, third - start
        # A FILE has that too, but after another pointer into its buffer.
        is_vector = (used <= room) & (room > 0) & (room <= sizes)
        is_vector[is_vector] = (
            batch.word(found.places[is_vector], -1) - start[is_vector] > sizes[is_vector]
        )
        self._mark(self._is_vector, found.targets, is_vector, room)
        # A deque's iterator has both ends of one buffer, and that buffer's place in the index.
        is_iterator = (used >= _DEQUE_BYTES.start) & (used < _DEQUE_BYTES.stop) & (room > sizes)
        chosen = np.flatnonzero(is_iterator)
        is_current = batch.word(found.places[chosen], -1) - start[chosen] < used[chosen]
        chosen = chosen[is_current & fits(used[chosen], sizes[chosen])]
        self._is_index[self._extents.targets(third[chosen])[1]] = True
        self._observe_old_strings(batch)
        self._is_no_text[batch.starts[0]] |= batch.first_words.astype(np.uint8) < ord("\t")
        self._is_no_text[found.sources[found.addresses == self._extents.starts[found.sources]]] = (
            True
        )

    def matches(self, graph: Graph) -> Iterator[Match]:
        yield BlockType(TypeKind.STRING), self._is_old_string | self._is_string & ~self._is_no_text
        yield BlockType(TypeKind.VECTOR), self._is_vector
        if self._is_index.any():
            sources, targets = graph.edges()
            listed = targets[self._is_index[sources]]
            is_buffer = self._extents.sizes[listed] - np.uint64(_DEQUE_BYTES.start) < 296
            yield BlockType(TypeKind.DEQUE), listed[is_buffer]
            yield BlockType(TypeKind.DEQUE), self._is_index

    def _mark(self, flags: Flags, targets: Indexes, is_likely: Flags, requested: Words) -> None:
        targets = targets[is_likely]
        flags[targets[fits(requested[is_likely], self._extents.sizes[targets])]] = True

    def _observe_old_strings(self, batch: Batch) -> None:
        blocks, places = batch.starts
        sizes, length = self._extents.sizes[blocks], batch.first_words
        chosen = np.flatnonzero(length - np.uint64(1) < sizes)
        places, sizes, length = places[chosen], sizes[chosen], length[chosen]
        room = batch.word(places, 1)
        is_string = (length <= room) & (room < sizes) & fits(room + np.uint64(25), sizes)
        is_string &= batch.word(places, 2).astype(np.uint32) + np.uint32(1) < _MOST_REFERENCES
        # Where the text must end, there is its last letter and a zero.
        letters = batch.words.view(np.uint8)
        ends = 8 * places + _OLD_HEADER_BYTES + length.view(np.intp)
        is_string &= letters.take(ends, mode="clip") == 0
        is_string &= letters.take(ends - 1, mode="clip") >= ord("\t")
        is_string &= batch.word(places, 3).astype(np.uint8) >= ord(" ")
        self._is_old_string[blocks[chosen[is_string]]] = True

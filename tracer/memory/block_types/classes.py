"""C++ objects, by the pointer to a virtual table that each starts with.

The two words before such a table are 0 and the class's type information, whose second word points
to its mangled name. That is the Itanium C++ ABI, and stripping leaves it in place.
"""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tracer.arch.cpu import ADDRESS_BITS
from tracer.arrays import Words, inside
from tracer.binary.symbolizer import ModuleNames
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.pattern import Batch, Match, Pattern
from tracer.memory.reachability.extents import Extents
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE

_MOST_CANDIDATES, _MOST_CLASSES = 200_000, 30_000
_NOT_IN_AN_ADDRESS = np.uint64(2**64 - 2**ADDRESS_BITS + 7)
_MANGLED_TYPE = re.compile(rb"\*?((?:[1-9]\d*[A-Za-z_$]|[NSZ])[\w$.]*)")


class Classes(Pattern):
    """Objects, and arrays from new[], which have their length first."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        super().__init__(image, extents)
        files = [(each.start, each.end) for each in image.mappings if each.inode]
        self._files = np.array(files, np.uint64).reshape(-1, 2)
        # For each block: the number of its class, from 1. An array's is negative.
        self._numbers = np.zeros(len(extents), np.int16)
        self._by_table: dict[int, int] = {}
        # The same, by some bits of a table's address.
        self._recent_tables = np.zeros(2**16, np.uint64)
        self._recent_numbers = np.zeros(2**16, np.int16)
        self._by_name: dict[str, int] = {}
        self._symbols: dict[int, ModuleNames] = {}

    def observe(self, batch: Batch) -> None:
        (blocks, places), first = batch.starts, batch.first_words
        numbers = self._classes_of(first)
        counted = np.flatnonzero(first - np.uint64(1) < self._extents.sizes[blocks] >> np.uint64(3))
        numbers[counted] = -self._classes_of(batch.word(places[counted], 1))
        self._numbers[blocks] = numbers

    def matches(self, graph: Graph) -> Iterator[Match]:
        names = ["", *self._by_name]
        blocks = np.flatnonzero(self._numbers).astype(np.int32)
        blocks = blocks[np.argsort(self._numbers[blocks], kind="stable")]
        cuts = np.flatnonzero(np.diff(self._numbers[blocks])) + 1
        for part in filter(len, np.split(blocks, cuts)):
            number = int(self._numbers[part[0]])
            if number < 0:
                yield BlockType(TypeKind.ARRAY, names[-number]), part
            else:
                # Whole pages are what a program's own allocator asks for. They hold many objects.
                is_pool = self._extents.sizes[part] % PAGE <= 8
                yield BlockType(TypeKind.CLASS, names[number]), part[~is_pool]
                yield from [(BlockType(TypeKind.POOL, names[number]), part[is_pool])] * bool(
                    is_pool.any()
                )

    def _classes_of(self, words: Words) -> NDArray[np.int16]:
        slots = (words >> np.uint64(3)).astype(np.uint16)
        is_recent = self._recent_tables[slots] == words
        numbers = self._recent_numbers[slots] * is_recent
        chosen = np.flatnonzero(~is_recent & (words & _NOT_IN_AN_ADDRESS == 0) & (words >= PAGE))
        chosen = chosen[inside(words[chosen], self._files)]
        tables, index = np.unique(words[chosen], return_inverse=True)
        numbers[chosen] = np.array(list(map(self._number_of, tables.tolist())), np.int16)[index]
        self._recent_tables[slots[chosen]] = words[chosen]
        self._recent_numbers[slots[chosen]] = numbers[chosen]
        return numbers

    def _number_of(self, table: int) -> int:
        if table not in self._by_table and len(self._by_table) < _MOST_CANDIDATES:
            name = self._name_of(table) if len(self._by_name) < _MOST_CLASSES else None
            self._by_table[table] = (
                self._by_name.setdefault(name, len(self._by_name) + 1) if name else 0
            )
        return self._by_table.get(table, 0)

    def _name_of(self, table: int) -> str | None:
        image = self._image
        if len(before := self._words(table - 16, 2)) < 2 or before[0]:
            return None
        if info := before[1]:
            parts = self._words(info, 2)
            is_info = len(parts) == 2 and image.mapping_at(parts[0])
            found = is_info and _MANGLED_TYPE.fullmatch(image.read_string(parts[1]))
            return found[1].decode() if found else None
        # With -fno-rtti, only the table's own symbol has the name.
        if owner := image.object_at(table):
            names = self._symbols.setdefault(owner.bias, ModuleNames(owner.elf, ""))
            if (symbol := names.covering(table - owner.bias)) and symbol.name.startswith("_ZTV"):
                return symbol.name.removeprefix("_ZTV")
        return None

    def _words(self, address: int, count: int) -> list[int]:
        content = self._image.read_constant(address, 8 * count)
        return np.frombuffer(content, np.uint64, len(content) // 8).tolist()

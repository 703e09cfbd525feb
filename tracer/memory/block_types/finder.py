"""Runs the patterns that suit a process, and gives each block the type of the best one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Words
from tracer.binary.symbolizer import readable_names
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.buffers import Buffers
from tracer.memory.block_types.classes import Classes
from tracer.memory.block_types.gobjects import GObjects
from tracer.memory.block_types.linked_nodes import LinkedNodes
from tracer.memory.block_types.pattern import Batch, Pattern
from tracer.memory.block_types.text import Text
from tracer.memory.reachability.extents import Extents, Pointers
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage

_TYPE_INFO = "typeinfo for "
# std::make_shared puts an object behind its counts.
_MADE_SHARED = re.compile(r"std::_Sp_counted_ptr_inplace<(.*), std::allocator<.*")


@dataclass(frozen=True)
class Typed:
    """The type of each block, as an index into `types`. The first of those is unknown."""

    numbers: NDArray[np.uint32]
    types: Sequence[BlockType]


class TypeFinder:
    """Watches one pass over a process's memory."""

    def __init__(self, image: ProcessImage, extents: Extents, walked: Words) -> None:
        self._extents = extents
        self._walked = walked
        # From the least sure to the most.
        kinds: list[type[Pattern]] = [Text]
        if _is_cplusplus(image):
            kinds += [Buffers, LinkedNodes, Classes]
        if any(each.name.startswith("libgobject-2") for each in image.mappings):
            kinds.append(GObjects)
        self._patterns = [kind(image, extents) for kind in kinds]

    def observe(self, pages: Words, rows: Words, found: Pointers) -> None:
        batch = Batch(self._extents, pages, rows.reshape(-1), found, self._walked)
        for each in self._patterns:
            each.observe(batch)

    def finish(self, graph: Graph) -> Typed:
        numbers = np.zeros(len(self._extents), np.uint32)
        known = {BlockType(): 0}
        while self._patterns:
            for kind, blocks in self._patterns.pop(0).matches(graph):
                # A vector's buffer starts with its first element.
                if kind.kind in (TypeKind.CLASS, TypeKind.POOL) and (
                    vector := known.get(BlockType(TypeKind.VECTOR))
                ):
                    is_vector = numbers[blocks] == vector
                    elements = BlockType(TypeKind.VECTOR, kind.name)
                    numbers[blocks[is_vector]] = known.setdefault(elements, len(known))
                    blocks = blocks[~is_vector]
                numbers[blocks] = known.setdefault(kind, len(known))
        return Typed(numbers, _demangled(list(known)))


def _demangled(types: Sequence[BlockType]) -> list[BlockType]:
    classes = (TypeKind.CLASS, TypeKind.ARRAY, TypeKind.POOL, TypeKind.VECTOR)
    mangled = {each: f"_ZTI{each.name}" for each in types if each.kind in classes and each.name}
    readable = readable_names(mangled.values())

    def name(symbol: str) -> str:
        whole = readable[symbol].removeprefix(_TYPE_INFO).removeprefix("_ZTI")
        return _MADE_SHARED.sub(r"\1", whole)

    return [replace(each, name=name(mangled[each])) if each in mangled else each for each in types]


def _is_cplusplus(image: ProcessImage) -> bool:
    """A C structure may look like a container's node, and should not be called one."""
    if any(each.name.startswith(("libstdc++", "libc++")) for each in image.mappings):
        return True
    return any(b"St9exception" in each.elf.contents(".rodata") for each in image.objects[:1])

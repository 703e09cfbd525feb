"""GObject instances, by the class that each points to. The layouts are those of gobject/gtype.c."""

import re
from collections.abc import Iterator

import numpy as np

from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.memory.block_types.pattern import Batch, Match, Pattern, fits
from tracer.memory.reachability.extents import Extents
from tracer.memory.reachability.graph import Graph
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, is_touched, word_at, words_at

# A TypeNode ends with its ancestors, of which it is the first. Before those, in words:
_DATA_BEFORE, _NAME_BEFORE = 5, 4
_ANCESTORS_AT = (56, 64, 72)
# In a TypeData, the sizes of an instance and of its private part follow the pointer to the class.
_DATA_WORDS = 12
_MOST_NODES, _MOST_GLOBAL_WORDS = 20_000, 2**15
_TYPE_NAME = re.compile(rb"[A-Za-z_][\w+-]{2,}")
# Before GLib 2.76, instances share pages that are aligned to this or more.
_SLICE_PAGE = 1024


class GObjects(Pattern):
    """Instances of the types that derive from GObject, or from another fundamental type."""

    def __init__(self, image: ProcessImage, extents: Extents) -> None:
        super().__init__(image, extents)
        # The address of each node, and of its list of ancestors.
        self._nodes: dict[int, int] = {}

    def observe(self, batch: Batch) -> None:
        found = batch.to_starts
        own = found.where(found.sources == found.targets)
        starts = self._extents.starts[own.sources]
        is_node = np.isin(own.addresses - starts, _ANCESTORS_AT)
        if len(self._nodes) < _MOST_NODES:
            self._nodes.update(
                zip(starts[is_node].tolist(), own.addresses[is_node].tolist(), strict=True)
            )

    def matches(self, graph: Graph) -> Iterator[Match]:
        classes = {found[0]: found[1:] for found in map(self._class_of, self._nodes) if found}
        names = self._names([quark for quark, *_ in classes.values()])
        sources, targets = graph.edges()
        is_class = self._flags()
        is_class[list(classes)] = True
        sources, targets = sources[is_class[targets]], targets[is_class[targets]]
        for block, (quark, size, data) in classes.items():
            if name := names.get(quark):
                users = sources[targets == block]
                starts, sizes = self._extents.starts[users], self._extents.sizes[users]
                is_page = (starts % _SLICE_PAGE == 0) & (sizes > 2 * size) & (sizes < 4 * PAGE)
                yield BlockType(TypeKind.SLICES, name), users[is_page]
                is_instance = fits(np.full(len(users), size, np.uint64), sizes) & (starts != data)
                yield BlockType(TypeKind.GOBJECT, name), users[is_instance]

    def _class_of(self, node: int) -> tuple[int, int, int, int] | None:
        """Returns its class's block, its name's quark, an instance's size and its data."""
        memory, ancestors = self._image.memory, self._nodes[node]
        data = word_at(memory, ancestors - 8 * _DATA_BEFORE)
        words = (
            words_at(memory, data, _DATA_WORDS)
            if is_touched(memory, data)
            else np.zeros(1, np.uint64)
        )
        is_block, blocks = self._extents.targets(words[:-1])
        for at, block in zip(np.flatnonzero(is_block).tolist(), blocks.tolist(), strict=True):
            if word_at(memory, int(words[at])) == node:
                public, private = words[at + 1 :].view(np.uint16)[:2].tolist()
                quark = word_at(memory, ancestors - 8 * _NAME_BEFORE) % 2**32
                return block, quark, public + private, data
        return None

    def _names(self, quarks: list[int]) -> dict[int, str]:
        """GLib has a global that points to the text of each quark, of which the first is null."""
        image, memory = self._image, self._image.memory

        def name(table: int, quark: int) -> str:
            text = image.read_string(word_at(memory, table + 8 * quark))
            return text.decode() if _TYPE_NAME.fullmatch(text) else ""

        for before, each in zip(image.mappings, image.mappings[1:], strict=False):
            if quarks and "w" in each.permissions and before.name.startswith("libglib-2"):
                words = words_at(memory, each.start, min(each.size // 8, _MOST_GLOBAL_WORDS))
                for table in words[self._extents.targets(words)[0]].tolist():
                    if not word_at(memory, table) and all(name(table, n) for n in quarks[:8]):
                        return {quark: name(table, quark) for quark in quarks}
        return {}

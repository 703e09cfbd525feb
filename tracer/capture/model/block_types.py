"""What a block is, as far as its contents tell."""

import enum
from dataclasses import dataclass

from tracer.capture.model.choice import Choice


class TypeKind(Choice):
    """The pattern by which a block was recognised."""

    UNKNOWN = enum.auto()
    CLASS = enum.auto()
    ARRAY = enum.auto()
    POOL = enum.auto()
    GOBJECT = enum.auto()
    SLICES = enum.auto()
    TREE_NODE = enum.auto()
    LIST_NODE = enum.auto()
    HASH_NODE = enum.auto()
    HASH_BUCKETS = enum.auto()
    VECTOR = enum.auto()
    DEQUE = enum.auto()
    STRING = enum.auto()
    TEXT = enum.auto()


# Suppressions, filters and profiles go by these names, so they are a part of the interface.
_TYPE_NAMES = {
    TypeKind.UNKNOWN: "{size} B",
    TypeKind.CLASS: "{name}",
    TypeKind.ARRAY: "{name}[]",
    TypeKind.POOL: "pool with {name}",
    TypeKind.GOBJECT: "{name}",
    TypeKind.SLICES: "GSlice page of {name}",
    TypeKind.TREE_NODE: "std::map node",
    TypeKind.LIST_NODE: "std::list node",
    TypeKind.HASH_NODE: "std::unordered_map node",
    TypeKind.HASH_BUCKETS: "std::unordered_map buckets",
    TypeKind.VECTOR: "std::vector{of} buffer",
    TypeKind.DEQUE: "std::deque buffer",
    TypeKind.STRING: "std::string buffer",
    TypeKind.TEXT: "text",
}


@dataclass(frozen=True, slots=True)
class BlockType:
    """What some blocks are. Those that match no pattern are told apart by their size."""

    kind: TypeKind = TypeKind.UNKNOWN
    name: str = ""
    size: int = 0

    def __str__(self) -> str:
        of = f"<{self.name}>" * bool(self.name)
        return _TYPE_NAMES[self.kind].format(name=self.name, size=self.size, of=of)

    @property
    def is_object(self) -> bool:
        return self.kind in (TypeKind.CLASS, TypeKind.GOBJECT)

    @property
    def is_known(self) -> bool:
        return self.kind != TypeKind.UNKNOWN

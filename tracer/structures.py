"""C structures, declared by the names of their members."""

import ctypes
from struct import Struct
from typing import Any


def structure(name: str, /, **members: Any) -> Any:
    """Returns a ctypes structure with these members, in this order."""
    return type(name, (ctypes.Structure,), {"_fields_": list(members.items())})


def packed(kind: Any) -> Any:
    """Returns the same structure with no padding."""
    layout = {"_pack_": 1, "_layout_": "ms", "_fields_": kind._fields_}
    return type(kind.__name__, (ctypes.Structure,), layout)


def array_in(kind: Any, data: bytes) -> Any:
    """Reads as many structures as the data holds. Raises ValueError if a part of one is left."""
    return (kind * -(-len(data) // ctypes.sizeof(kind))).from_buffer_copy(data)


def unpacker(kind: Any, *members: str, start: int = 0) -> Struct:
    """Returns a reader of a few members, for paths on which ctypes is too slow.

    The members are given in order, and may be nested, as `event.pid`. The bytes that it reads
    begin at the offset `start` of the structure.
    """
    layout, end = "=", start
    for path in members:
        member, offset = kind, 0
        for name in path.split("."):
            offset, member = offset + getattr(member, name).offset, dict(member._fields_)[name]
        count, element = (
            (member._length_, member._type_) if hasattr(member, "_length_") else (1, member)
        )
        code = {1: "b", 2: "h", 4: "i", 8: "q"}[ctypes.sizeof(element)]
        layout += f"{offset - end}x{count}{code if element(-1).value < 0 else code.upper()}"
        end = offset + ctypes.sizeof(member)
    return Struct(layout)


def word_pairs(data: bytes) -> dict[int, int]:
    """Reads a table of 64-bit tags and values, such as the auxiliary vector."""
    words = memoryview(data[: len(data) // 16 * 16]).cast("Q")
    return dict(zip(words[::2], words[1::2], strict=True))

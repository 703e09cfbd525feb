"""Go's table of functions, lines and inlined calls (runtime/symtab.go). Stripping keeps it."""

import bisect
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from ctypes import c_int16, c_int32, c_uint8, c_uint32, c_uint64
from typing import NamedTuple

import numpy as np

from tracer.binary.eh_frame import read_unsigned
from tracer.structures import structure, unpacker

# The header starts with one of these: from Go 1.18, and from 1.20.
MAGIC_1_18, MAGIC_1_20 = b"\xf0\xff\xff\xff\0\0\x01\x08", b"\xf1\xff\xff\xff\0\0\x01\x08"
_PCDATA_INLINE_INDEX, _FUNCDATA_INLINE_TREE = 2, 3
_NONE = 0xFFFFFFFF
_MAX_NAME_BYTES, _MAX_ROWS, _MAX_INLINING = 4096, 100_000, 256
_IS_TOP_FRAME, _WRITES_SP = 1, 2

# The runtime's structures, as far as they are used.
_Header = structure(
    "pcHeader",
    magic=c_uint64,
    nfunc=c_uint64,
    nfiles=c_uint64,
    textStart=c_uint64,
    offsets=c_uint64 * 5,
)
_Function = structure(
    "_func",
    entryOff=c_uint32,
    nameOff=c_int32,
    args=c_int32,
    deferreturn=c_uint32,
    pcsp=c_uint32,
    pcfile=c_uint32,
    pcln=c_uint32,
    npcdata=c_uint32,
    cuOffset=c_uint32,
)
_InlinedCall = structure(
    "inlinedCall", funcID=c_uint8, nameOff=c_int32, parentPc=c_int32, startLine=c_int32
)
_InlinedCall118 = structure(
    "inlinedCall",
    parent=c_int16,
    funcID=c_uint8,
    file=c_int32,
    line=c_int32,
    nameOff=c_int32,
    parentPc=c_int32,
)
_name_of = unpacker(_Function, "nameOff").unpack_from
_frame_of = unpacker(_Function, "nameOff", "pcsp").unpack_from
_lines_of = unpacker(_Function, "nameOff", "pcfile", "pcln", "cuOffset").unpack_from
_table_count_of = unpacker(_Function, "npcdata").unpack_from


class Place(NamedTuple):
    """A line in a Go function."""

    function: str
    file: str | None
    line: int | None
    inlined: bool


class Framing(NamedTuple):
    """How a function uses its stack."""

    code: range
    name: Callable[[], str]
    is_outermost: bool
    switches_stacks: bool
    # The end of each stretch of its code, and the bytes below the return address there.
    depths: Iterator[tuple[int, int]]


class FunctionTable:
    """Offsets count from the start of the Go code. Damage raises one of eh_frame.DAMAGE."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._is_old = data.startswith(MAGIC_1_18)
        self._record_bytes = 40 if self._is_old else 44
        header = _Header.from_buffer_copy(data)
        count, offsets = header.nfunc, list(header.offsets)
        self._names, self._units, self._files, self._values, self._functions = offsets
        if not 0 < count < len(data) or sorted(offsets) != offsets or offsets[-1] > len(data):
            raise ValueError("not a table of Go functions")
        index = np.frombuffer(data, "<u4", 2 * count + 1, self._functions)
        self._entries: list[int] = index[::2].tolist()
        self._records: list[int] = (index[1::2].astype(np.int64) + self._functions).tolist()
        self._decoded: dict[int, tuple[list[int], list[int]]] = {}

    def find(self, name: str) -> range | None:
        number = self._by_name_offset.get(
            self._data.find(f"\0{name}\0".encode(), self._names) + 1 - self._names
        )
        return None if number is None else range(self._entries[number], self._entries[number + 1])

    def locate(self, offset: int, read_tree: Callable[[int, int], bytes]) -> Iterator[Place]:
        """The function there, then each one that it was inlined into."""
        number = bisect.bisect_right(self._entries, offset) - 1
        if not 0 <= number < len(self._records):
            return
        inside = offset - self._entries[number]
        own_name, files, lines, unit = _lines_of(self._data, self._records[number])
        indexes, tree = self._inlining(number)
        for _ in range(_MAX_INLINING):
            index = self._value_at(indexes, inside) if tree != _NONE else -1
            file, line, name = None, self._value_at(lines, inside), own_name
            if (file_number := self._value_at(files, inside)) >= 0:
                (at,) = struct.unpack_from("<I", self._data, self._units + 4 * (unit + file_number))
                file = None if at == _NONE else self._string(self._files + at)
            if index >= 0:
                name, inside = self._inlined_call(read_tree, tree, index)
            yield Place(self._string(self._names + name), file, max(line, 0) or None, index >= 0)
            if index < 0:
                return

    def framings(self) -> Iterator[Framing]:
        for number, record in enumerate(self._records):
            name, depths = _frame_of(self._data, record)
            flags = self._data[record + self._record_bytes - 3]
            yield Framing(
                range(self._entries[number], self._entries[number + 1]),
                functools.partial(self._string, self._names + name),
                bool(flags & _IS_TOP_FRAME),
                bool(flags & _WRITES_SP),
                self._rows(depths),
            )

    def fits_trees(self, read_tree: Callable[[int, int], bytes]) -> bool:
        """Whether the inlined calls read that way have real names, and lie in their functions."""
        checked = 0
        for number in range(0, len(self._records), max(1, len(self._records) // 200)):
            if (tree := self._inlining(number)[1]) != _NONE:
                name, parent = self._inlined_call(read_tree, tree, 0)
                is_name = (
                    0 < name < self._units - self._names and self._data[self._names + name - 1] == 0
                )
                if not (
                    is_name and 0 <= parent < self._entries[number + 1] - self._entries[number]
                ):
                    return False
                checked += 1
        return checked > 0

    @functools.cached_property
    def _by_name_offset(self) -> dict[int, int]:
        offsets = (_name_of(self._data, at)[0] for at in self._records)
        return {offset: number for number, offset in enumerate(offsets)}

    def _inlining(self, number: int) -> tuple[int, int]:
        """Where a function's table of inlining indexes is, and its tree of inlined calls."""
        record = self._records[number]
        end = record + self._record_bytes
        (tables,) = _table_count_of(self._data, record)
        if tables <= _PCDATA_INLINE_INDEX or self._data[end - 1] <= _FUNCDATA_INLINE_TREE:
            return 0, _NONE
        (indexes,) = struct.unpack_from("<I", self._data, end + 4 * _PCDATA_INLINE_INDEX)
        (tree,) = struct.unpack_from("<I", self._data, end + 4 * (tables + _FUNCDATA_INLINE_TREE))
        return indexes, tree

    def _inlined_call(
        self, read_tree: Callable[[int, int], bytes], tree: int, index: int
    ) -> tuple[int, int]:
        """The offset of its name, and of the place in the function that it was inlined at."""
        kind = _InlinedCall118 if self._is_old else _InlinedCall
        size = ctypes.sizeof(kind)
        call = kind.from_buffer_copy(read_tree(tree + index * size, size))
        return call.nameOff, call.parentPc

    def _string(self, at: int) -> str:
        return self._data[at : at + _MAX_NAME_BYTES].partition(b"\0")[0].decode(errors="replace")

    def _value_at(self, table: int, offset: int) -> int:
        if table not in self._decoded:
            rows = list(self._rows(table))
            self._decoded[table] = [end for end, _ in rows], [value for _, value in rows]
        ends, values = self._decoded[table]
        index = bisect.bisect_right(ends, offset)
        return values[index] if index < len(values) else -1

    def _rows(self, table: int) -> Iterator[tuple[int, int]]:
        """Pairs of a zigzag change of the value, and the length of code that it holds for."""
        at, end, value = self._values + table, 0, -1
        for row in range(_MAX_ROWS if table else 0):
            change, at = read_unsigned(self._data, at)
            if not change and row:
                return
            length, at = read_unsigned(self._data, at)
            value += -(change >> 1) - 1 if change & 1 else change >> 1
            end += length
            yield end, value

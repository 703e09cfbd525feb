"""Source lines and inlined calls, read with elfutils' libdw.

The calls are made directly, for two things that drgn leaves out: the qualified name of an inlined
C++ or Rust function, and the functions that are nested in others, such as lambdas.
"""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_long, c_uint64, c_void_p
from typing import Any

LIBRARY = "libdw.so.1"

_TAG_INLINED_SUBROUTINE = 0x1D
# With lexical, catch and try blocks.
_SCOPE_TAGS = (_TAG_INLINED_SUBROUTINE, 0x0B, 0x25, 0x32)
_TAG_POINTER_TYPE, _AT_TYPE = 0x0F, 0x49
_AT_CALL_FILE, _AT_CALL_LINE = 0x58, 0x59
_AT_LINKAGE_NAMES = (0x6E, 0x2007)
_UNIT_SKELETON = 4
_MAX_NESTING = 256

# Dwarf_Die and Dwarf_Attribute are opaque, and no larger than this.
_Entry = c_uint64 * 4
_Visitor = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_Entry), c_void_p)
_RESULTS = {
    **dict.fromkeys(
        ("begin", "addrdie", "getsrc_die", "attr_integrate", "diecu", "formref_die"), c_void_p
    ),
    **dict.fromkeys(("linesrc", "filesrc", "diename", "formstring"), c_char_p),
    **dict.fromkeys(("ranges", "getfuncs"), c_long),
}

# A function's name, the file and line that the address is at in it, and whether it returns void *.
Place = tuple[str | None, str | None, int | None, bool]
_Scopes = list[tuple[int, int, Any]]


@functools.cache
def load_library() -> Any:
    library = ctypes.CDLL(LIBRARY)
    for name, result in _RESULTS.items():
        getattr(library, f"dwarf_{name}").restype = result
    return library


class Dwarf:
    """The DWARF of one file, opened by libdw."""

    def __init__(self, descriptor: int) -> None:
        self._dw = load_library()
        self._file = c_void_p(self._dw.dwarf_begin(descriptor, 0))
        # The scopes directly inside an entry, by the entry's address in memory.
        self._inner: dict[int, _Scopes] = {}

    def places(self, address: int) -> list[Place]:
        """The innermost inlined function comes first."""
        unit = self._unit_of(address)
        if unit is None:
            return []
        row, number = c_void_p(self._dw.dwarf_getsrc_die(unit, c_uint64(address))), c_int()
        self._dw.dwarf_lineno(row, byref(number))
        file, line = _text(self._dw.dwarf_linesrc(row, None, None)), number.value or None

        places: list[Place] = []
        for function in reversed(self._functions_at(unit, address)):
            places.append((self._name(function), file, line, self._returns_memory(function)))
            file, line = self._call_site(function)
        return places or [(None, file, line, False)]

    def _unit_of(self, address: int) -> Any:
        unit = _Entry()
        if self._dw.dwarf_addrdie(self._file, c_uint64(address), unit):
            return unit
        # clang writes no index of addresses.
        return next(
            (u for u in self._units if self._dw.dwarf_haspc(u, c_uint64(address)) > 0), None
        )

    @functools.cached_property
    def _units(self) -> list[Any]:
        units, at = [], c_void_p()
        while not self._dw.dwarf_get_units(
            self._file, at, byref(at), None, None, u := _Entry(), None
        ):
            units.append(u)
        return units

    def _functions_at(self, unit: Any, address: int) -> list[Any]:
        """The function that holds the address, then each one inlined into that."""
        found: list[Any] = []
        scope = unit
        for _ in range(_MAX_NESTING):
            if scope[0] not in self._inner:
                entries = self._functions_in(unit) if scope is unit else self._children(scope)
                self._inner[scope[0]] = [(*span, e) for e in entries for span in self._ranges(e)]
            scope = next(
                (e for low, high, e in self._inner[scope[0]] if low <= address < high), None
            )
            if scope is None:
                break
            if not found or self._dw.dwarf_tag(scope) == _TAG_INLINED_SUBROUTINE:
                found.append(scope)
        return found

    def _functions_in(self, unit: Any) -> list[Any]:
        functions = []

        def visit(entry: Any, _argument: int) -> int:
            functions.append(_Entry(*entry.contents))
            return 0

        kind, split = ctypes.c_uint8(), _Entry()
        self._dw.dwarf_cu_info(c_void_p(unit[1]), None, byref(kind), None, split, None, None, None)
        is_split = kind.value == _UNIT_SKELETON and split[0]
        self._dw.dwarf_getfuncs(split if is_split else unit, _Visitor(visit), None, c_long(0))
        return functions

    def _children(self, scope: Any) -> Iterator[Any]:
        child = _Entry()
        missing = self._dw.dwarf_child(scope, child)
        while not missing:
            if self._dw.dwarf_tag(child) in _SCOPE_TAGS:
                yield _Entry(*child)
            missing = self._dw.dwarf_siblingof(child, child)

    def _ranges(self, entry: Any) -> Iterator[tuple[int, int]]:
        base, low, high, at = c_uint64(), c_uint64(), c_uint64(), 0
        while (at := self._dw.dwarf_ranges(entry, c_long(at), *map(byref, (base, low, high)))) > 0:
            # The linker leaves the functions that it discarded at address 0.
            if low.value:
                yield low.value, high.value

    def _attribute(self, entry: Any, name: int) -> Any:
        found = _Entry()
        return found if self._dw.dwarf_attr_integrate(entry, name, found) else None

    def _name(self, function: Any) -> str | None:
        for name in _AT_LINKAGE_NAMES:
            symbol = self._dw.dwarf_formstring(self._attribute(function, name))
            if symbol and symbol.startswith((b"_Z", b"_R")):
                return _text(symbol)
        return _text(self._dw.dwarf_diename(function))

    def _returns_memory(self, function: Any) -> bool:
        """DWARF has `void *` as a pointer type that names no other type."""
        result = _Entry()
        if not self._dw.dwarf_formref_die(self._attribute(function, _AT_TYPE), result):
            return False
        is_pointer = self._dw.dwarf_tag(result) == _TAG_POINTER_TYPE
        return is_pointer and not self._attribute(result, _AT_TYPE)

    def _call_site(self, function: Any) -> tuple[str | None, int | None]:
        index, line, files = c_uint64(), c_uint64(), c_void_p()
        unit = _Entry()
        self._dw.dwarf_formudata(self._attribute(function, _AT_CALL_LINE), byref(line))
        if self._dw.dwarf_formudata(self._attribute(function, _AT_CALL_FILE), byref(index)):
            return None, None
        self._dw.dwarf_diecu(function, unit, None, None)
        self._dw.dwarf_getsrcfiles(unit, byref(files), None)
        return _text(self._dw.dwarf_filesrc(files, index, None, None)), line.value or None


def _text(value: bytes | None) -> str | None:
    return value.decode(errors="replace") if value else None

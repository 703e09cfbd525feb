"""An ELF symbol table, searched by name or by address."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype(
    {
        "names": ["name", "info", "other", "section", "address", "size"],
        "formats": ["<u4", "u1", "u1", "<u2", "<u8", "<u8"],
    }
)
_NOTYPE, _OBJECT, _FUNC, _IFUNC = 0, 1, 2, 10
_MAX_NAME_BYTES = 4096
_MAX_ALIASES = 32


@dataclass(frozen=True)
class Symbol:
    """A named range of addresses in an ELF file."""

    name: str
    address: int
    size: int


class SymbolTable:
    """The symbols of one file."""

    def __init__(self, entries: bytes, names: bytes) -> None:
        self._names = names
        self._all = np.frombuffer(entries, ENTRY, len(entries) // ENTRY.itemsize)
        kinds = np.isin(self._all["info"] & 15, (_NOTYPE, _OBJECT, _FUNC, _IFUNC))
        self._defined = self._all[kinds & (self._all["section"] != 0)]

    def __bool__(self) -> bool:
        return len(self._defined) > 0

    def find(self, name: str) -> Symbol | None:
        if name.encode(errors="surrogateescape") not in self._names:
            return None
        return next(iter(self.matching(re.escape(name))), None)

    def matching(self, pattern: str) -> list[Symbol]:
        """The defined symbols whose whole name matches a regular expression."""
        # The linker stores a name that is the tail of another only once, so matches may overlap.
        search = re.compile(f"(?:{pattern})[\0@]".encode(errors="surrogateescape")).search
        starts, at = [], 0
        while found := search(self._names, at):
            starts.append(found.start())
            at = found.start() + 1
        hits = self._defined[np.isin(self._defined["name"], starts)]
        return [self._symbol(entry) for entry in hits]

    def names_of(self, indexes: NDArray[Any]) -> list[str]:
        """The names of entries, defined or not, as relocations count them."""
        if not len(self._all):
            return [""] * len(indexes)
        return [
            self._name(start) for start in self._all["name"].take(indexes, mode="clip").tolist()
        ]

    def covering(self, address: int) -> Symbol | None:
        """Returns the symbol whose extent holds the address.

        One that is only near would mislead.
        """
        entries, starts = self._by_address
        end = int(starts.searchsorted(np.uint64(address), "right"))
        nearby = entries[max(0, end - _MAX_ALIASES) : end]
        holders = nearby[np.uint64(address) - nearby["address"] < nearby["size"]]
        return min(map(self._symbol, holders), key=_preference, default=None)

    def next_start(self, address: int) -> int:
        starts = self._by_address[1]
        at = int(starts.searchsorted(np.uint64(address), "right"))
        return int(starts[at]) if at < len(starts) else 2**64

    def overlapping(self, addresses: range) -> list[Symbol]:
        """The functions that have a byte in the range."""
        entries, starts = self._by_address
        inside = (starts < addresses.stop) & (starts + entries["size"] > addresses.start)
        found = entries[inside & (entries["info"] & 15 == _FUNC)]
        return [self._symbol(entry) for entry in found[:_MAX_ALIASES]]

    @functools.cached_property
    def _by_address(self) -> tuple[NDArray[Any], NDArray[np.uint64]]:
        sized = self._defined[self._defined["size"] > 0]
        ordered = sized[np.argsort(sized["address"], kind="stable")]
        return ordered, np.ascontiguousarray(ordered["address"])

    def _name(self, start: int) -> str:
        end = self._names.find(b"\0", start, start + _MAX_NAME_BYTES)
        name = self._names[start : end if end >= 0 else start + _MAX_NAME_BYTES]
        return name.partition(b"@")[0].decode(errors="replace")

    def _symbol(self, entry: Any) -> Symbol:
        return Symbol(self._name(int(entry["name"])), int(entry["address"]), int(entry["size"]))


def _preference(symbol: Symbol) -> tuple[int, int, int, str]:
    """The innermost symbol, and among its aliases the one that programs call it by."""
    underscores = len(symbol.name) - len(symbol.name.lstrip("_"))
    return -symbol.address, underscores, len(symbol.name), symbol.name

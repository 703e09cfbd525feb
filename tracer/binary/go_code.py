"""The Go code in an ELF file. Its own table names it and unwinds it, even when it is stripped."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from tracer.binary.eh_frame import DAMAGE
from tracer.binary.elf import ElfFile, FileIdentity, MalformedElf
from tracer.binary.go_table import MAGIC_1_18, MAGIC_1_20, Framing, FunctionTable, Place

# Words of the runtime's moduledata. The base of the inlining trees moves from release to release.
_NAMES_POINTER, _TEXT, _DATA_START, _DATA_END = 1, 22, 24, 31
_TREE_BASE_CANDIDATES = range(38, 48)
_TABLE_START = re.compile(re.escape(MAGIC_1_18) + b"|" + re.escape(MAGIC_1_20))
_MAX_FALSE_STARTS = 64
_MAX_RECENT = 4

_recent: dict[FileIdentity, GoCode | None] = {}


def is_go(elf: ElfFile) -> bool:
    return bool(
        elf.section(".go.buildinfo") or elf.section(".gopclntab") or elf.section(".note.go.buildid")
    )


class GoCode:
    """All addresses are those of the file."""

    def __init__(self, elf: ElfFile, content: bytes, module: list[int]) -> None:
        self._elf = elf
        self.content = content
        self._table, self.text = FunctionTable(content), module[_TEXT]
        self.data = range(module[_DATA_START], module[_DATA_END])
        for index in _TREE_BASE_CANDIDATES:
            self._trees = module[index]
            with contextlib.suppress(MalformedElf, *DAMAGE):
                if self._table.fits_trees(self._read_tree):
                    return
        raise ValueError("no trees of inlined calls")

    def find(self, name: str) -> range | None:
        code = self._table.find(name)
        return code and range(self.text + code.start, self.text + code.stop)

    def places(self, address: int) -> Iterator[Place]:
        """Yields the calls at an address, innermost first. There are none outside the Go code."""
        with contextlib.suppress(MalformedElf, *DAMAGE):
            yield from self._table.locate(address - self.text, self._read_tree)

    def framings(self) -> Iterator[Framing]:
        return self._table.framings()

    def _read_tree(self, offset: int, size: int) -> bytes:
        return self._elf.read_at(self._trees + offset, size)


def find_go_code(elf: ElfFile) -> GoCode | None:
    """Returns None for other programs, for Go before 1.18, and for a layout that is not known.

    The unwinder, the symbolizer and the heap profile each open the file, and share one result.
    """
    if not is_go(elf):
        return None
    if (key := elf.identity) not in _recent:
        if len(_recent) == _MAX_RECENT:
            del _recent[next(iter(_recent))]
        _recent[key] = _search(elf)
    return _recent[key]


def _search(elf: ElfFile) -> GoCode | None:
    for address, content in _table_candidates(elf):
        with contextlib.suppress(MalformedElf, *DAMAGE):
            if module := _module_data(elf, address, content):
                return GoCode(elf, content, module)
    return None


def _module_data(elf: ElfFile, table: int, content: bytes) -> list[int] | None:
    """Finds the runtime's moduledata, and returns its words.

    It starts with pointers to the table and to its names.
    """
    names = table + int.from_bytes(content[32:40], "little")
    for segment in (each for each in elf.segments if each.is_data):
        words = elf.relocated_words(segment)
        for at in np.flatnonzero(words[:-_NAMES_POINTER] == table).tolist():
            if int(words[at + _NAMES_POINTER]) == names:
                module: list[int] = words[at : at + _TREE_BASE_CANDIDATES.stop].tolist()
                return module
    return None


def _table_candidates(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """An external linker merges the table's section into another."""
    if section := elf.section(".gopclntab"):
        regions = [section]
    else:
        regions = [each for each in elf.segments if each.kind == "PT_LOAD"]
    for region in regions:
        with contextlib.suppress(MalformedElf):
            content = elf.read(region.offset, region.size)
            for _, found in zip(
                range(_MAX_FALSE_STARTS), _TABLE_START.finditer(content), strict=False
            ):
                yield region.address + found.start(), content[found.start() :]

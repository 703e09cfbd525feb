"""The Go code in an ELF file. Its own table names it and unwinds it, even when it is stripped."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from tracer.abi import const
from tracer.binary import unwind_rules as rules
from tracer.binary.eh_frame import DAMAGE
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.go_table import MAGIC_1_18, MAGIC_1_20, Framing, FunctionTable, Place

# Words of the runtime's moduledata. The base of the inlining trees moves from release to release.
_NAMES_POINTER, _TEXT, _DATA_START, _DATA_END = 1, 22, 24, 31
_TREE_BASE_CANDIDATES = range(38, 48)
_TABLE_START = re.compile(re.escape(MAGIC_1_18) + b"|" + re.escape(MAGIC_1_20))
_MAX_FALSE_STARTS = 64
# These leave the goroutine's stack, and the frame pointer still leads back to it.
_COME_BACK = ("runtime.systemstack", "runtime.asmcgocall")
# These leave it for the scheduler, whose stack starts with them.
_LEAVE_FOR_GOOD = ("runtime.mcall", "runtime.morestack")
# A function that has a frame saves the frame pointer just below its return address.
_BP_SLOT = -2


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
        """Innermost first. There are none outside the Go code."""
        with contextlib.suppress(MalformedElf, *DAMAGE):
            yield from self._table.locate(address - self.text, self._read_tree)

    def unwind_rows(self) -> Iterator[tuple[int, int]]:
        """Each address at which the rule changes, and the new rule."""
        with contextlib.suppress(*DAMAGE):
            for function in self._table.framings():
                start = at = self.text + function.code.start
                if not 0 <= start < 2**62:
                    return
                for end, depth in function.depths:
                    yield at, _rule(function, depth)
                    at = start + min(end, len(function.code))
                yield at, rules.NO_RULE

    def _read_tree(self, offset: int, size: int) -> bytes:
        return self._elf.read_at(self._trees + offset, size)


def find_go_code(elf: ElfFile) -> GoCode | None:
    """None for other programs, for Go before 1.18, and for a layout that is not known."""
    for address, content in _table_candidates(elf) if is_go(elf) else ():
        with contextlib.suppress(MalformedElf, *DAMAGE):
            if module := _module_data(elf, address, content):
                return GoCode(elf, content, module)
    return None


def _rule(function: Framing, depth: int) -> int:
    if function.is_outermost or (function.switches_stacks and function.name() in _LEAVE_FOR_GOOD):
        return rules.OUTERMOST
    if function.switches_stacks and function.name() in _COME_BACK:
        return rules.pack(const.RULE_BP, 16, _BP_SLOT, const.SLOT_LOST)
    if function.switches_stacks or not 0 <= depth < 2**30:
        return rules.UNSUPPORTED
    return rules.pack(const.RULE_SP, depth + 8, _BP_SLOT if depth else 0, const.SLOT_LOST)


def _module_data(elf: ElfFile, table: int, content: bytes) -> list[int] | None:
    """It starts with pointers to the table and to its names."""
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

"""Finds the Go runtime in a process: its table of functions, and two of its variables."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np
from capstone import x86

from tracer.binary.eh_frame import DAMAGE
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.probe_sites import decoder
from tracer.capture.stacks import Frame
from tracer.golang.function_table import MAGIC_1_18, MAGIC_1_20, FunctionTable
from tracer.target.loader import LoadedObject
from tracer.target.process import Process

# Words of the runtime's moduledata. The base of the inlining trees moves from release to release.
_NAMES_POINTER, _TEXT, _DATA_START, _DATA_END = 1, 22, 24, 31
_TREE_BASE_CANDIDATES = range(38, 48)
_TABLE_START = re.compile(re.escape(MAGIC_1_18) + b"|" + re.escape(MAGIC_1_20))
_MAX_FALSE_STARTS = 64
_MAX_FUNCTION_BYTES = 2**14


class UnreadableGo(Exception):
    """Its text completes "The Go heap cannot be read, because ..."."""


def is_go(elf: ElfFile) -> bool:
    return bool(
        elf.section(".go.buildinfo") or elf.section(".gopclntab") or elf.section(".note.go.buildid")
    )


class GoRuntime:
    def __init__(self, process: Process, program: LoadedObject) -> None:
        self._program = program
        self._frames: dict[int, Frame] = {}
        for address, content in _table_candidates(program.elf):
            with contextlib.suppress(MalformedElf, *DAMAGE):
                if module := self._module_data(process, address, content):
                    self._table, self._text = FunctionTable(content), module[_TEXT] - program.bias
                    self._data = range(module[_DATA_START], module[_DATA_END])
                    for index in _TREE_BASE_CANDIDATES:
                        self._trees = module[index] - program.bias
                        with contextlib.suppress(MalformedElf, *DAMAGE):
                            if self._table.fits_trees(self._read_tree):
                                return
        raise UnreadableGo(
            "its runtime is older than Go 1.18, or has a layout that memtrace does not know"
        )

    def variables_used_by(self, *functions: str) -> list[int]:
        """A stripped program names no variable, but its code holds their addresses."""
        addresses = []
        for code in filter(None, map(self._table.find, functions)):
            start = self._text + code.start
            with contextlib.suppress(MalformedElf):
                body = self._program.elf.read_at(start, min(len(code), _MAX_FUNCTION_BYTES))
                for instruction in decoder().disasm(body, start + self._program.bias):
                    after = instruction.address + instruction.size
                    addresses += [
                        after + operand.mem.disp
                        for operand in instruction.operands
                        if operand.type == x86.X86_OP_MEM
                        and operand.mem.base == x86.X86_REG_RIP
                        and operand.size == 8
                    ]
        return [address for address in dict.fromkeys(addresses) if address in self._data]

    def frame(self, return_address: int) -> Frame:
        """The runtime records an address for each inlined call too, so each gives one frame."""
        if return_address not in self._frames:
            address, found = return_address - self._program.bias, None
            with contextlib.suppress(MalformedElf, *DAMAGE):
                found = self._table.locate(address - 1 - self._text, self._read_tree)
            function, file, line, inlined = found or (None, None, None, False)
            self._frames[return_address] = Frame(
                function, self._program.mapping.name, address, file, line, inlined
            )
        return self._frames[return_address]

    def _read_tree(self, offset: int, size: int) -> bytes:
        return self._program.elf.read_at(self._trees + offset, size)

    def _module_data(self, process: Process, table: int, content: bytes) -> list[int] | None:
        """It starts with pointers to the table and to its names. The process has them relocated."""
        bias = self._program.bias
        names = table + bias + int.from_bytes(content[32:40], "little")
        for segment in (each for each in self._program.elf.segments if each.is_data):
            size = min(segment.size, self._program.elf.size) & ~7
            words = np.frombuffer(process.read((segment.address + bias) & ~7, size), np.uint64)
            for at in np.flatnonzero(words[:-_NAMES_POINTER] == table + bias).tolist():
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

"""The Go runtime in a process: the addresses of its variables, and the names of its frames."""

import contextlib
from collections.abc import Iterator
from typing import Any

from capstone import x86

from tracer.binary.elf import MalformedElf
from tracer.binary.go_code import find_go_code
from tracer.binary.probe_sites import decoder
from tracer.capture.stacks import Frame
from tracer.target.loader import LoadedObject

_MAX_FUNCTION_BYTES = 2**14


class UnreadableGo(Exception):
    """Its text completes "The Go heap cannot be read, because ..."."""


class GoRuntime:
    def __init__(self, program: LoadedObject) -> None:
        self._program = program
        self._frames: dict[int, Frame] = {}
        if not (code := find_go_code(program.elf)):
            raise UnreadableGo(
                "its runtime is older than Go 1.18, or has a layout that memtrace does not know"
            )
        self._code = code

    def variables_used_by(self, *functions: str) -> list[int]:
        """A stripped program names no variable, but its code holds their addresses."""
        addresses = [
            instruction.address + instruction.size + operand.mem.disp
            for instruction in self._instructions(*functions)
            for operand in instruction.operands
            if operand.type == x86.X86_OP_MEM
            and operand.mem.base == x86.X86_REG_RIP
            and operand.size == 8
        ]
        return [self._program.bias + at for at in dict.fromkeys(addresses) if at in self._code.data]

    def sizes_indexed_by(self, function: str) -> set[int]:
        """To index an array of structures, the code shifts by their size."""
        shifts = (
            each.operands[1] for each in self._instructions(function) if each.mnemonic == "shl"
        )
        return {1 << each.imm % 64 for each in shifts if each.type == x86.X86_OP_IMM}

    def _instructions(self, *functions: str) -> Iterator[Any]:
        for code in filter(None, map(self._code.find, functions)):
            with contextlib.suppress(MalformedElf):
                body = self._program.elf.read_at(code.start, min(len(code), _MAX_FUNCTION_BYTES))
                yield from decoder().disasm(body, code.start)

    def frame(self, return_address: int) -> Frame:
        """The runtime records an address for each inlined call too, so each gives one frame."""
        if return_address not in self._frames:
            address = return_address - self._program.bias
            unknown = (None, None, None, False)
            function, file, line, inlined = next(self._code.places(address - 1), unknown)
            self._frames[return_address] = Frame(
                function, self._program.mapping.name, address, file, line, inlined
            )
        return self._frames[return_address]

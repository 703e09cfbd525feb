"""Where in an x86-64 function a probe is cheapest, and still sees each call exactly once.

The kernel emulates a few instructions and single-steps all others, at several times the cost
(arch_uprobe_analyze_insn in arch/x86/kernel/uprobes.c).
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import capstone
import numpy as np
from capstone import x86

from tracer.binary.elf import ElfFile
from tracer.binary.symbols import Symbol

ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")

# push reg, a relative jump or call, a conditional jump, or the one-byte nop.
EMULATED = re.compile(
    rb"\x41?[\x50-\x57]|[\xeb\x70-\x7f].|(?:[\xe8\xe9]|\x0f[\x80-\x8f]).{4}|\x90", re.DOTALL
)
_NOP5 = b"\x0f\x1f\x44\x00\x00"
_MAX_OPENING_BYTES = 96
_MAX_FUNCTION_BYTES = 2**16
_SHORT_JUMP_REACH = 130
_LEAVES_THE_OPENING = {
    capstone.CS_GRP_JUMP,
    capstone.CS_GRP_CALL,
    capstone.CS_GRP_RET,
    capstone.CS_GRP_INT,
}
_LEGACY_NAMES = {"a": "rax", "b": "rbx", "c": "rcx", "d": "rdx"}


@dataclass(frozen=True)
class ProbeSite:
    """An instruction to probe, and the register that holds each argument there."""

    address: int
    is_emulated: bool
    # Where each argument that was asked for is, at that address.
    registers: dict[int, str]


def choose_sites(
    elf: ElfFile, requests: Sequence[tuple[Symbol, Sequence[int], bool]]
) -> list[ProbeSite]:
    """Returns a site for each request.

    A request names a function, the arguments that must be readable, and whether its result matters.
    """
    sites = [_first_emulated(elf, *request) for request in requests]
    moved = [
        (function.address, site.address)
        for (function, _, _), site in zip(requests, sites, strict=True)
        if site and site.address != function.address
    ]
    entered = _long_jump_targets(elf, moved) | _short_jump_targets(elf, moved)
    return [
        site
        if site and not any(function.address < target <= site.address for target in entered)
        else ProbeSite(_entry(elf, function), False, {n: ARGUMENT_REGISTERS[n] for n in arguments})
        for (function, arguments, _), site in zip(requests, sites, strict=True)
    ]


@functools.cache
def decoder() -> Any:
    disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    disassembler.detail = True
    return disassembler


def _entry(elf: ElfFile, function: Symbol) -> int:
    """A new kernel turns a probed five-byte nop into a call, which no backtrace can pass."""
    return function.address + len(_NOP5) * (elf.read_at(function.address, len(_NOP5)) == _NOP5)


def _first_emulated(
    elf: ElfFile, function: Symbol, arguments: Sequence[int], returns: bool
) -> ProbeSite | None:
    """Follows the arguments through the straight-line start of the function."""
    body = elf.read_at(function.address, min(function.size or 16, _MAX_FUNCTION_BYTES))
    holds = {ARGUMENT_REGISTERS[number]: number for number in arguments}
    for instruction in decoder().disasm(body[:_MAX_OPENING_BYTES], function.address):
        if EMULATED.fullmatch(instruction.bytes):
            registers = {number: register for register, number in holds.items()}
            is_entry = instruction.address == function.address
            if len(registers) == len(arguments) and (
                is_entry
                or (
                    len(body) == function.size
                    and not _reenters(body, function, instruction.address)
                )
            ):
                return ProbeSite(instruction.address, True, registers)
            return None
        written = {
            whole_register(instruction.reg_name(each)) for each in instruction.regs_access()[1]
        }
        # The call is known at its exit by the return address, which must be on top of the stack.
        if _LEAVES_THE_OPENING & set(instruction.groups) or (returns and "rsp" in written):
            return None
        copied = holds.get(copied_register(instruction))
        holds = {register: number for register, number in holds.items() if register not in written}
        if copied is not None:
            holds[instruction.reg_name(instruction.operands[0].reg)] = copied
    return None


def copied_register(instruction: Any) -> str:
    """The source of a 64-bit move between registers."""
    if instruction.id == x86.X86_INS_MOV:
        target, source = instruction.operands
        if target.type == source.type == x86.X86_OP_REG and target.size == 8:
            return str(instruction.reg_name(source.reg))
    return ""


def whole_register(register: str) -> str:
    """The 64-bit register that this one is a part of."""
    if part := re.fullmatch(r"(r\d+)[dwb]?", register):
        return part[1]
    if part := re.fullmatch(r"[re]?([abcd])[xlh]", register):
        return _LEGACY_NAMES[part[1]]
    if part := re.fullmatch(r"[re]?(si|di|bp|sp)l?", register):
        return f"r{part[1]}"
    return register


def _reenters(body: bytes, function: Symbol, site: int) -> bool:
    """Whether the function may jump back into its opening. A switch's table could lead anywhere."""
    end = function.address
    has_table = jumps_by_register = False
    for address, size, mnemonic, operands in decoder().disasm_lite(body, function.address):
        end = address + size
        has_table |= mnemonic == "movsxd" and "*4]" in operands
        if mnemonic.split()[-1].startswith(("j", "loop")):
            if operands.startswith("0x"):
                if function.address < int(operands, 16) <= site:
                    return True
            elif "*8" in operands:
                return True
            else:
                jumps_by_register |= "[" not in operands
    return end != function.address + len(body) or (has_table and jumps_by_register)


def _long_jump_targets(elf: ElfFile, openings: Sequence[tuple[int, int]]) -> set[int]:
    """Addresses in these openings that any bytes of the file would jump to, if read as a jump.

    That finds a way in from another function, or from a cold part that was split off.
    """
    targets: set[int] = set()
    for load in (each for each in elf.segments if each.is_code and openings):
        code = np.frombuffer(elf.read(load.offset, load.size), np.uint8)
        opcode = code[1:-4]
        is_jump = (opcode | 1 == 0xE9) | ((code[:-5] == 0x0F) & (opcode >> 4 == 8))
        operands = np.flatnonzero(is_jump) + 2
        distances = code[operands[:, None] + np.arange(4)].view("<i4").ravel()
        reached = load.address + operands + 4 + distances
        for entry, site in openings:
            targets.update(reached[(reached > entry) & (reached <= site)].tolist())
    return targets


def _short_jump_targets(elf: ElfFile, openings: Sequence[tuple[int, int]]) -> set[int]:
    """The same for two-byte jumps. Too many bytes look like one, so the neighbours are decoded."""
    targets = set()
    for entry, site in openings:
        nearby = range(max(0, entry - _SHORT_JUMP_REACH), site + _SHORT_JUMP_REACH)
        tables = (elf.exports, elf.symbols)
        for function in {each for table in tables for each in table.overlapping(nearby)}:
            body = elf.read_at(function.address, min(function.size, _MAX_FUNCTION_BYTES))
            for _, _, mnemonic, operands in decoder().disasm_lite(body, function.address):
                if mnemonic.startswith("j") and operands.startswith("0x"):
                    targets.add(int(operands, 16))
    return targets

"""Where to read the result of an x86-64 function that may throw.

A return probe replaces the return address, and an exception that meets it ends the process.
So each way out gets an ordinary probe: on the last jump before the `ret`, which the kernel
emulates, or else on the `ret` itself.
"""

from dataclasses import dataclass
from typing import Any

import capstone
from capstone import x86

from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.probe_sites import EMULATED, copied_register, decoder, whole_register
from tracer.binary.unwind_table import UnwindTable

_MAX_INSTRUCTIONS = 20_000
_MAX_FORWARDS = 4
_LONGEST_INSTRUCTION = 15
_DEAD_ENDS = (x86.X86_INS_UD2, x86.X86_INS_HLT, x86.X86_INS_INT3)


@dataclass(frozen=True)
class ExitSite:
    address: int
    is_emulated: bool
    # The condition code under which the jump leads to the `ret`, or None if it always does.
    condition: int | None = None
    # Where the result is at that point, and how far the stack has yet to shrink.
    register: str = "rax"
    depth: int = 0


class ExitFinder:
    def __init__(self, elf: ElfFile, table: UnwindTable) -> None:
        self._elf = elf
        self._table = table

    def exits(self, entry: int, occupied: set[int]) -> set[ExitSite]:
        """Follows tail calls within the file. No jump in `occupied` is used: it has a probe."""
        sites: set[ExitSite] = set()
        # Each run of straight-line code, with the jump that leads to it.
        pending: list[tuple[int, ExitSite | None]] = [(entry, None)]
        expanded: set[int] = set()
        budget = _MAX_INSTRUCTIONS
        while pending and budget > 0:
            start, jump = pending.pop()
            *body, last = self._straight_run(start) or [None]
            budget -= len(body) + 1
            if last is None:
                continue
            if capstone.CS_GRP_RET in last.groups:
                usable = jump and jump.address not in occupied and _hoisted(jump, body)
                sites.add(usable or ExitSite(last.address, is_emulated=False))
            elif last.address not in expanded:
                expanded.add(last.address)
                pending += self._successors(last)
        return sites

    def forwards_to(self, entry: int) -> int | None:
        """Where a function leads that does nothing but jump to another."""
        target = None
        for _ in range(_MAX_FORWARDS):
            run = [
                each
                for each in self._straight_run(target or entry)
                if each.id != x86.X86_INS_ENDBR64
            ]
            if (
                len(run) != 1
                or run[0].id != x86.X86_INS_JMP
                or not (onward := self._successors(run[0]))
            ):
                break
            target = onward[0][0]
        return target

    def _straight_run(self, address: int) -> list[Any]:
        """Up to and including the next instruction that may go elsewhere."""
        run: list[Any] = []
        while len(run) < _MAX_INSTRUCTIONS:
            try:
                code = self._elf.read_at(address, _LONGEST_INSTRUCTION)
            except MalformedElf:
                return []
            instruction = next(decoder().disasm(code, address, 1), None)
            if instruction is None or instruction.id in _DEAD_ENDS:
                return []
            run.append(instruction)
            if {capstone.CS_GRP_JUMP, capstone.CS_GRP_CALL, capstone.CS_GRP_RET} & set(
                instruction.groups
            ):
                return run
            address += instruction.size
        return []

    def _successors(self, instruction: Any) -> list[tuple[int, ExitSite | None]]:
        here, after = instruction.address, instruction.address + instruction.size
        if capstone.CS_GRP_CALL in instruction.groups:
            # What follows a call that never returns is another function, with another rule.
            rules = {self._table.rule_at(self._elf.offset_of(at)) for at in (here, after)}
            return [(after, None)] if len(rules) == 1 else []
        (operand,) = instruction.operands
        if operand.type != x86.X86_OP_IMM:
            is_slot = operand.type == x86.X86_OP_MEM and operand.mem.base == x86.X86_REG_RIP
            name = self._elf.imports.get(after + operand.mem.disp) if is_slot else None
            own = self._elf.exports.find(name) if name else None
            return [(own.address, None)] if own else []
        if not EMULATED.fullmatch(instruction.bytes):
            return [(operand.imm, None), *[(after, None)] * (instruction.id != x86.X86_INS_JMP)]
        if instruction.id == x86.X86_INS_JMP:
            return [(operand.imm, ExitSite(here, True))]
        condition = instruction.bytes[instruction.bytes[0] == 0x0F] & 15
        return [
            (operand.imm, ExitSite(here, True, condition)),
            (after, ExitSite(here, True, condition ^ 1)),
        ]


def _hoisted(jump: ExitSite, body: list[Any]) -> ExitSite | None:
    """The jump as a site, if the result and the stack's depth are known there already."""
    register, depth = "rax", 0
    for instruction in reversed(body):
        written = {
            whole_register(instruction.reg_name(each)) for each in instruction.regs_access()[1]
        }
        if register in written and not (register := copied_register(instruction)):
            return None
        if instruction.id == x86.X86_INS_POP:
            depth += 8
        elif "rsp" in written:
            if instruction.id != x86.X86_INS_ADD or instruction.operands[1].type != x86.X86_OP_IMM:
                return None
            depth += instruction.operands[1].imm
    is_known = depth >= 0 and register != "rsp"
    return ExitSite(jump.address, True, jump.condition, register, depth) if is_known else None

"""Where to read the result of an x86-64 function, with no return probe.

A return probe replaces the return address. An exception or a backtrace that meets it stops there,
and the kernel kills a thread that has switched stacks in between. So each way out gets an ordinary
probe: on the jump before it, which the kernel emulates, or else on an instruction that it steps.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from capstone import CS_AC_WRITE, x86

from tracer.arch.x86_64.flow import ExitPath
from tracer.arch.x86_64.probe_sites import copied_register, decoder, whole_register
from tracer.binary.elf import ElfFile

_MAX_ADDEND = 2**15 - 1


@dataclass(frozen=True)
class Value:
    """A register plus a number, or the word at that address. With no register, zero."""

    register: str | None
    addend: int = 0
    is_loaded: bool = False


@dataclass(frozen=True)
class ExitSite:
    """An instruction at which a probe can read what a function is about to return."""

    address: int
    # The result, and the address of the return address, as they can be told at that point.
    result: Value
    frame: Value
    is_emulated: bool = False
    # The condition code under which the jump leads out, or None if it always does.
    condition: int | None = None
    # The call goes on in code that is not known, and has no result yet.
    escapes: bool = False


def exit_site(
    elf: ElfFile, way: ExitPath, occupied: Collection[int], *, stores_result: bool
) -> ExitSite:
    """The cheapest place on a way out. `occupied` are the addresses of other kinds of probe.

    Paths often share their last instructions. A probe that has to be stepped therefore goes as
    early as it can, where only this path pays for it.
    """
    start, last = way.run[0].address, way.run[-1].address
    site = ExitSite(last, Value(way.result), Value("rsp"), escapes=way.result is None)
    if way.is_open:
        return site
    for instruction in reversed(list(decoder().disasm(elf.read_at(start, last - start), start))):
        if instruction.id == x86.X86_INS_NOP:
            continue
        result, frame = _before(instruction, site.result), _before(instruction, site.frame)
        has_stored = stores_result and _stores(instruction)
        if has_stored or not result or not frame or not frame.register or frame.is_loaded:
            return site
        if instruction.address in occupied:
            return site
        site = replace(site, address=instruction.address, result=result, frame=frame)
    if not way.jump or way.jump.address in occupied:
        return site
    # A failure is rare, and every call that passes its test would pay for a probe there.
    if way.jump.condition is not None and site.result == Value(None) and not stores_result:
        return site
    return replace(site, address=way.jump.address, is_emulated=True, condition=way.jump.condition)


def _before(instruction: Any, value: Value) -> Value | None:
    """The same value in terms of the state before the instruction, if there are such."""
    if value.is_loaded and _stores(instruction):
        return None
    written = {whole_register(instruction.reg_name(each)) for each in instruction.regs_access()[1]}
    if instruction.id == x86.X86_INS_SYSCALL:
        written |= {"rax", "rcx", "r11"}
    if value.register not in written:
        return value
    source = _source(instruction, value.register)
    if not source or abs(source.addend + value.addend) > _MAX_ADDEND:
        return None
    if source.is_loaded or not source.register:
        return None if value.addend or value.is_loaded else source
    return Value(source.register, source.addend + value.addend, value.is_loaded)


def _source(instruction: Any, register: str | None) -> Value | None:
    """What the instruction puts into a register that it writes."""
    kind, operands = instruction.id, instruction.operands
    if register == "rsp" and kind in (x86.X86_INS_POP, x86.X86_INS_LEAVE):
        return Value("rsp" if kind == x86.X86_INS_POP else "rbp", 8)
    if copied := copied_register(instruction):
        return Value(copied)
    if len(operands) != 2 or operands[0].size < 4:
        return None
    target, source = operands
    if kind == x86.X86_INS_XOR and source.type == x86.X86_OP_REG and source.reg == target.reg:
        return Value(None)
    if target.size != 8:
        return None
    if source.type == x86.X86_OP_IMM and kind in (x86.X86_INS_ADD, x86.X86_INS_SUB):
        return Value(register, source.imm if kind == x86.X86_INS_ADD else -source.imm)
    if source.type == x86.X86_OP_MEM and kind in (x86.X86_INS_LEA, x86.X86_INS_MOV):
        place, base = source.mem, instruction.reg_name(source.mem.base, "rip")
        is_plain = base != "rip" and base == whole_register(base)
        if is_plain and not place.index and not place.segment:
            return Value(base, place.disp, kind == x86.X86_INS_MOV)
    return None


def _stores(instruction: Any) -> bool:
    """Whether the instruction may write to memory.

    capstone takes some vector stores for reads, so a first operand in memory counts too.
    """
    is_harmless = instruction.id in (x86.X86_INS_CMP, x86.X86_INS_TEST, x86.X86_INS_NOP)
    return instruction.id in (x86.X86_INS_PUSH, x86.X86_INS_SYSCALL) or any(
        each.type == x86.X86_OP_MEM and (each.access & CS_AC_WRITE or not (at or is_harmless))
        for at, each in enumerate(instruction.operands)
    )

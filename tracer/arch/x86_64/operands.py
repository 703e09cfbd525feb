"""What the operands of a function's instructions tell about a stripped program."""

from capstone import x86

from tracer.arch.x86_64.probe_sites import decoder


def words_used_by(code: bytes, address: int) -> list[int]:
    """Returns the address of each 64-bit variable that the code reads or writes."""
    return [
        instruction.address + instruction.size + operand.mem.disp
        for instruction in decoder().disasm(code, address)
        for operand in instruction.operands
        if operand.type == x86.X86_OP_MEM
        and operand.mem.base == x86.X86_REG_RIP
        and operand.size == 8
    ]


def shifts_in(code: bytes, address: int) -> set[int]:
    """Returns each constant number of bits by which the code shifts a value left."""
    counts = (
        each.operands[1] for each in decoder().disasm(code, address) if each.mnemonic == "shl"
    )
    return {each.imm % 64 for each in counts if each.type == x86.X86_OP_IMM}

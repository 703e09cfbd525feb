"""Runs a function's call frame instructions (DWARF 5, section 6.4.2)."""

from collections.abc import Iterator

from tracer.binary.eh_frame import Cie, read_signed, read_unsigned

# Where a caller's register is: unchanged (None), at an offset from the CFA, where an expression
# says, in another register, or nowhere.
Location = None | int | bytes | tuple[int] | str
UNDEFINED = "undefined"
UNKNOWN = "unknown"
# The CFA's register or expression, its offset, and a Location for each register of interest.
State = tuple[int | bytes, int, tuple[Location, ...]]

_ADVANCE_BYTES = {2: 1, 3: 2, 4: 4}
_MAX_REMEMBERED = 64


def run(
    cie: Cie, instructions: bytes, columns: dict[int, int], initial: State
) -> Iterator[tuple[int, State]]:
    """Yields each offset in the function, and the state from there on.

    `columns` maps the DWARF numbers of the registers of interest to their place in a State.
    """
    base, offset, saved = initial
    remembered: list[State] = []
    code, at, position = instructions, 0, 0
    location: Location
    while at < len(code):
        opcode = code[at]
        at += 1
        if opcode >> 6 == 1:
            yield position, (base, offset, saved)
            position += (opcode & 63) * cie.code_alignment
        elif opcode == 0x0E:  # def_cfa_offset
            offset, at = read_unsigned(code, at)
        elif opcode == 0:
            pass
        elif opcode >= 0x80 or opcode in _REGISTER_OPCODES:
            register, location, at = _register_rule(cie, opcode, code, at)
            if (column := columns.get(register)) is not None:
                if location is _RESTORE:
                    location = initial[2][column]
                saved = (*saved[:column], location, *saved[column + 1 :])
        elif width := _ADVANCE_BYTES.get(opcode):
            yield position, (base, offset, saved)
            position += int.from_bytes(code[at : at + width], "little") * cie.code_alignment
            at += width
        elif opcode == 0x0A and len(remembered) < _MAX_REMEMBERED:
            remembered.append((base, offset, saved))
        elif opcode == 0x0B:
            base, offset, saved = remembered.pop()
        elif opcode in (0x0C, 0x0D, 0x12, 0x13):  # def_cfa, _register, _sf, _offset_sf
            if opcode != 0x13:
                base, at = read_unsigned(code, at)
            if opcode == 0x0C:
                offset, at = read_unsigned(code, at)
            elif opcode != 0x0D:
                offset, at = read_signed(code, at)
                offset *= cie.data_alignment
        elif opcode == 0x0F:  # def_cfa_expression
            base, at = _read_block(code, at)
        elif opcode == 0x2E:  # GNU_args_size matters only to exception handling.
            _, at = read_unsigned(code, at)
        else:
            raise ValueError(f"call frame instruction {opcode:#x}")
    yield position, (base, offset, saved)


_RESTORE = "restore"
_REGISTER_OPCODES = frozenset((0x05, 0x06, 0x07, 0x08, 0x09, 0x10, 0x11, 0x14, 0x15, 0x16, 0x2F))


def _register_rule(cie: Cie, opcode: int, code: bytes, at: int) -> tuple[int, Location, int]:
    if opcode >= 0x80:
        register, opcode = opcode & 63, 0x05 if opcode < 0xC0 else 0x06
    else:
        register, at = read_unsigned(code, at)
    if opcode in (0x05, 0x11, 0x2F):  # offset_extended, _sf, GNU_negative_offset_extended
        factor, at = (read_signed if opcode == 0x11 else read_unsigned)(code, at)
        return register, (-factor if opcode == 0x2F else factor) * cie.data_alignment, at
    if opcode in (0x06, 0x07, 0x08):  # restore_extended, undefined, same_value
        return register, {0x06: _RESTORE, 0x07: UNDEFINED, 0x08: None}[opcode], at
    if opcode in (0x10, 0x16):  # expression, val_expression
        expression, at = _read_block(code, at)
        return register, expression if opcode == 0x10 else UNKNOWN, at
    operand, at = read_unsigned(code, at)  # register, val_offset, val_offset_sf
    return register, (operand,) if opcode == 0x09 else UNKNOWN, at


def _read_block(code: bytes, at: int) -> tuple[bytes, int]:
    length, at = read_unsigned(code, at)
    return code[at : at + length], at + length

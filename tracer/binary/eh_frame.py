"""The records of .eh_frame: which code each unwind program covers.

The format is in the Linux Standard Base, under "Exception Frames". pyelftools reads it too, at a
tenth of the speed that attaching to a large program needs.
"""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from tracer.binary.elf import MAX_READ_BYTES, ElfFile, MalformedElf

_VALUE_FORMATS = {0: "Q", 2: "H", 3: "I", 4: "Q", 10: "h", 11: "i", 12: "q"}
_PC_RELATIVE = 0x10
_MAX_LEB_BYTES = 10
_MAX_CIE_BYTES = 256
_record_start = struct.Struct("<II").unpack_from
# What reading past the end, or a value that the format does not allow, raises.
DAMAGE = (IndexError, KeyError, ValueError, struct.error)


@dataclass(frozen=True, eq=False)
class Cie:
    """What a group of functions has in common."""

    code_alignment: int
    data_alignment: int
    address_range: struct.Struct
    is_relative: bool
    has_augmentation: bool
    is_signal_frame: bool
    instructions: bytes


def read_unsigned(data: bytes, at: int) -> tuple[int, int]:
    """Reads a LEB128 number. Returns it and the position after it."""
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value &= 0x7F
    for index in range(1, _MAX_LEB_BYTES):
        byte = data[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a LEB128 number is too long")


def read_signed(data: bytes, at: int) -> tuple[int, int]:
    value, end = read_unsigned(data, at)
    return value - (1 << 7 * (end - at) if data[end - 1] & 0x40 else 0), end


def find_eh_frame(elf: ElfFile) -> tuple[bytes, int]:
    """Returns its bytes and address. Without section headers, .eh_frame_hdr points to it."""
    section, index = elf.section(".eh_frame"), elf.segment("PT_GNU_EH_FRAME")
    if section:
        return elf.contents(".eh_frame"), section.address
    if index:
        with contextlib.suppress(MalformedElf, *DAMAGE):
            header = elf.read(index.offset, 12)
            address: int = struct.unpack_from(f"<{_VALUE_FORMATS[header[1] & 15]}", header, 4)[0]
            if header[1] & _PC_RELATIVE:
                address += index.address + 4
            return elf.read_at(address, MAX_READ_BYTES), address
    return b"", 0


def functions(data: bytes, address: int) -> Iterator[tuple[int, int, Cie, bytes]]:
    """Each function's start, size, CIE and instructions. A damaged record is passed over."""
    cies: dict[int, Cie] = {}
    end = 0
    while end + 8 <= len(data):
        at = end
        length, cie_distance = _record_start(data, at)
        end = at + 4 + length
        if not length or end > len(data):
            return
        try:
            if not cie_distance:
                cies[at] = _read_cie(data[at + 8 : min(end, at + _MAX_CIE_BYTES)])
                continue
            cie = cies[at + 4 - cie_distance]
            start, size = cie.address_range.unpack_from(data, at + 8)
            if cie.is_relative:
                start += address + at + 8
            at += 8 + cie.address_range.size
            if cie.has_augmentation:
                skipped, at = read_unsigned(data, at)
                at += skipped
        except DAMAGE:
            continue
        yield start, size, cie, data[at:end]


def _read_cie(body: bytes) -> Cie:
    at = body.index(0, 1) + 1
    augmentation = body[1 : at - 1].decode("ascii")
    code_alignment, at = read_unsigned(body, at)
    data_alignment, at = read_signed(body, at)
    _, at = read_unsigned(body, at)
    encoding = 0
    if augmentation:
        if augmentation[0] != "z":
            raise ValueError("an augmentation of unknown length")
        length, field = read_unsigned(body, at)
        at = field + length
        for letter in augmentation[1:]:
            if letter == "R":
                encoding = body[field]
            elif letter == "P":
                field += struct.calcsize(_VALUE_FORMATS[body[field] & 15])
            field += letter in "LPR"
    if encoding & 0xF0 not in (0, _PC_RELATIVE):
        raise ValueError("an address encoding that no linker writes")
    return Cie(
        code_alignment,
        data_alignment,
        struct.Struct("<" + 2 * _VALUE_FORMATS[encoding & 15]),
        is_relative=bool(encoding & _PC_RELATIVE),
        has_augmentation=bool(augmentation),
        is_signal_frame="S" in augmentation,
        instructions=body[at:],
    )

"""How a file's x86-64 code uses the slots of its global offset table."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from tracer.binary.elf import ElfFile

# `call [rip + distance]` and `jmp [rip + distance]`: two bytes, and then the distance.
_CALL_BYTES, _DISTANCE_AT = 6, 2
_INDIRECT, _CALL, _JUMP = 0xFF, 0x15, 0x25
_CHUNK_BYTES = 2**22


@dataclass
class SlotUses:
    """The calls through one slot, and whether any code reads the slot as a pointer."""

    # The instructions that call through the slot, or jump.
    calls: list[int] = field(default_factory=list)
    # Whether any other reads it, to keep the function's address or to compare it.
    is_address_taken: bool = False


def slot_uses(elf: ElfFile, slots: Collection[int]) -> dict[int, SlotUses]:
    """Looks at every byte that could make an operand relative to rip. Nothing is decoded."""
    uses = {slot: SlotUses() for slot in slots}
    for load in (each for each in elf.segments if each.is_code and slots):
        for start in range(load.address, load.address + load.size, _CHUNK_BYTES):
            code = np.frombuffer(elf.read_at(start, _CHUNK_BYTES + _CALL_BYTES - 1), np.uint8)
            places = np.flatnonzero(code[1:-4] & 0xC7 == 5)
            distances = code[places[:, None] + np.arange(_DISTANCE_AT, _CALL_BYTES)].view("<i4")
            targets = start + places + _CALL_BYTES + distances.ravel()
            for at in np.flatnonzero(np.isin(targets, list(slots))).tolist():
                place, found = int(places[at]), uses[int(targets[at])]
                if code[place] == _INDIRECT and code[place + 1] in (_CALL, _JUMP):
                    found.calls.append(start + place)
                else:
                    found.is_address_taken = True
    return uses


def call_through(call: int, word: int) -> tuple[int, bytes]:
    """Returns where to write what, so that the call at that address goes through this word."""
    distance = word - call - _CALL_BYTES
    return call + _DISTANCE_AT, distance.to_bytes(_CALL_BYTES - _DISTANCE_AT, "little", signed=True)

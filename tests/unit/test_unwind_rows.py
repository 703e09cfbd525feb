"""Unwind tables, beside readelf's."""

import random

import pytest
from harness import open_elf
from witnesses import readelf_rows

from tracer.abi import const, struct
from tracer.binary import eh_frame
from tracer.recording.stacks.unwind_table import load_table

KINDS = {"rsp": const.RULE_SP, "rbp": const.RULE_FP, "rbx": const.RULE_BASE}


def slot(cell):
    return int(cell[1:]) // 8 if cell.startswith("c-") else None


@pytest.mark.parametrize("name", ["libc.so.6", "libstdc++.so.6"])
def test_rows_equal_readelfs(name):
    path = f"/usr/lib/x86_64-linux-gnu/{name}"
    elf = open_elf(path)
    table = load_table(elf)
    rows = random.Random(1).sample(list(readelf_rows(path)), 10_000)
    checked = 0
    for row in rows:
        word = table.rule_at(elf.offset_of(int(row["LOC"], 16)))
        rule = struct.rule.from_buffer_copy(word.to_bytes(8, "little"))
        register, _, offset = row["CFA"].partition("+")
        if register in KINDS and row["ra"] == "c-8":
            assert rule.kind == KINDS[register], row
            assert rule.offset == int(offset), row
            for found, column in ((rule.fp_slot, "rbp"), (rule.base_slot, "rbx")):
                cell = row.get(column, "u")
                expected = const.SLOT_UNCHANGED if cell == "u" else slot(cell) or const.SLOT_LOST
                assert found == expected, row
            checked += 1
    assert checked > 9_900


def test_leb128_round_trips():
    generator = random.Random(2)
    for _ in range(2000):
        value = generator.getrandbits(generator.randrange(1, 62)) * generator.choice((1, -1))
        length = value.bit_length() // 7 + 1
        encoded = bytes(value >> 7 * i & 127 | (i < length - 1) << 7 for i in range(length))
        assert eh_frame.read_signed(encoded, 0) == (value, length)
        if value >= 0:
            assert eh_frame.read_unsigned(encoded, 0) == (value, length)

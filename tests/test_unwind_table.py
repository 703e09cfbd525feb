"""Unwind tables agree with readelf's reading of the same files."""

import os
import random
import re

import pytest
from harness import build, build_go, output_of

from tracer.abi import const, struct
from tracer.binary import eh_frame
from tracer.binary.elf import ElfFile
from tracer.binary.unwind_table import load_table

KINDS = {"rsp": const.RULE_SP, "rbp": const.RULE_BP, "rbx": const.RULE_BX}


def open_elf(path):
    return ElfFile(os.open(path, os.O_RDONLY), str(path))


def readelf_rows(path):
    """Each row of each function, as a dict from the column's name."""
    for block in output_of("readelf", "-wNF", path).stdout.split("\n\n"):
        lines = block.strip().splitlines()
        if len(lines) > 2 and " FDE " in lines[0]:
            end = int(lines[0].rpartition("..")[2], 16)
            cells = (re.sub(r" \(\w+\)", "", line).split() for line in lines[2:])
            rows = {row[0]: dict(zip(lines[1].split(), row, strict=True)) for row in cells}
            yield from (row for row in rows.values() if int(row["LOC"], 16) < end)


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
            assert (rule.kind, rule.offset) == (KINDS[register], int(offset)), row
            for found, column in ((rule.bp_slot, "rbp"), (rule.bx_slot, "rbx")):
                cell = row.get(column, "u")
                expected = const.SLOT_UNCHANGED if cell == "u" else slot(cell) or const.SLOT_LOST
                assert found == expected, row
            checked += 1
    assert checked > 9_900


def test_go_rows_equal_the_programs_dwarf():
    path = build_go(flags=("-ldflags=-compressdwarf=false",), package="./unprofiled")
    elf = open_elf(path)
    table, rows, checked = load_table(elf), list(readelf_rows(path)), 0
    for row in rows:
        word = table.rule_at(elf.offset_of(int(row["LOC"], 16)))
        rule = struct.rule.from_buffer_copy(word.to_bytes(8, "little"))
        if rule.kind == const.RULE_SP:
            assert f"rsp+{rule.offset}" == row["CFA"], row
            checked += 1
    assert checked > 0.98 * len(rows) > 1000


def test_a_file_without_section_headers_has_the_same_table():
    content = bytearray(build("family.c").read_bytes())
    whole = load_table(ElfFile.from_bytes(bytes(content), "whole"))
    content[0x28:0x30] = bytes(8)
    content[0x3C:0x40] = bytes(4)
    assert list(load_table(ElfFile.from_bytes(bytes(content), "bare")).words) == list(whole.words)


def test_a_forged_build_id_does_not_poison_the_cache():
    forged = "-Wl,--build-id=0x0123456789abcdef"
    first, second = (open_elf(build(source, forged)) for source in ("family.c", "threads.c"))
    assert first.build_id == second.build_id == "0123456789abcdef"
    assert load_table(first).rows != load_table(second).rows


def test_leb128_round_trips():
    generator = random.Random(2)
    for _ in range(2000):
        value = generator.getrandbits(generator.randrange(1, 62)) * generator.choice((1, -1))
        length = value.bit_length() // 7 + 1
        encoded = bytes(value >> 7 * i & 127 | (i < length - 1) << 7 for i in range(length))
        assert eh_frame.read_signed(encoded, 0) == (value, length)
        if value >= 0:
            assert eh_frame.read_unsigned(encoded, 0) == (value, length)

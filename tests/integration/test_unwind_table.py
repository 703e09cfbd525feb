"""Unwind tables agree with readelf's reading of the same files."""

from harness import build, build_go, open_elf
from witnesses import readelf_rows

from tracer.abi import const, struct
from tracer.binary.elf import ElfFile
from tracer.recording.stacks.unwind_table import load_table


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

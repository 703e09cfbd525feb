"""A probe moves off a function's first instruction only where that is equivalent."""

import pytest
from harness import library, open_elf

from tracer.arch.x86_64.probe_sites import choose_sites


def site_of(name, *, returns=False):
    elf = open_elf(library("openings.S", "libopenings.so"))
    (site,) = choose_sites(elf, [(elf.exports.find(name), [0], returns)])
    return site, elf.exports


@pytest.mark.parametrize(
    ("name", "register"),
    [
        ("pushes_first", "rdi"),
        ("marked_branch", "rdi"),
        ("tests_first", "rdi"),
        ("moves_argument", "r8"),
        ("moves_stack", "rdi"),
    ],
)
def test_the_first_emulated_instruction_is_chosen(name, register):
    site, symbols = site_of(name)
    assert site.address == symbols.find(f"{name}_site").address
    assert site.is_emulated is True
    assert site.registers == {0: register}


@pytest.mark.parametrize(
    "name",
    [
        *("loses_argument", "loses_low_byte", "keeps_half", "loses_copy_to_mul", "loops_back"),
        *("switches", "returns_at_once", "calls_by_register", "moves_stack"),
        *("entered_from_afar", "entered_from_nearby"),
    ],
)
def test_the_entry_is_kept_where_a_later_site_would_differ(name):
    site, symbols = site_of(name, returns=True)
    assert site.address == symbols.find(name).address
    assert site.is_emulated is False
    assert site.registers == {0: "rdi"}

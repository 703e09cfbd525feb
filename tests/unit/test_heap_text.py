"""The text of a heap report."""

import random
import re
from dataclasses import replace

import pytest
from harness import ROOT

from tracer.analysis.callers import is_wrapper
from tracer.capture.format.opening import open_capture
from tracer.capture.model.heap import Scan
from tracer.capture.model.stacks import Frame, Stack
from tracer.render.report import text_report
from tracer.render.stack_text import stack_lines
from tracer.render.view import View


def test_folding_accounts_for_every_frame():
    generator = random.Random(4)
    for _ in range(300):
        names = "".join(
            "".join(generator.choices("abc", k=generator.randint(1, 3))) * generator.randint(1, 5)
            for _ in range(4)
        )
        unfolded = ""
        for line in stack_lines(Stack(tuple(Frame(name, "m", 0) for name in names)), ""):
            if repeat := re.match(r"\.\.\. the (\d*) ?frames? above repeats? (\d+)", line):
                unfolded += unfolded[-int(repeat[1] or 1) :] * int(repeat[2])
            else:
                unfolded += line[0]
        assert unfolded == names


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("void std::vector<int, std::allocator<int>>::_M_realloc_insert<int>(int&&)", True),
        ("<alloc::string::String as core::clone::Clone>::clone", True),
        ("<u64 as core::fmt::Display>::fmt", True),
        ("<daemon::Job as core::fmt::Display>::fmt", False),
        ("g_malloc0", True),
        ("ClassAd::Insert(std::basic_string<char, std::char_traits<char>> const&)", False),
        ("std::string describe<int>(int)", False),
    ],
)
def test_what_counts_as_a_wrapper(function, expected):
    assert is_wrapper(Frame(function, "daemon", 0)) == expected


def test_the_opening_claims_no_more_than_the_scan_shows_and_hides_no_large_holder():
    capture = open_capture(ROOT / "tests/samples/1-leaks.mtrace")
    large, small = (replace(each, lost_bytes=0, lost_count=0) for each in capture.holders[:2])
    large = replace(large, bytes=2**21, is_growing=False)
    holders = (replace(small, bytes=2**20, is_growing=True), large)
    unsure = replace(capture.activity[0], scan=Scan(1, 1, 0, True, is_lower_bound=True))
    text = text_report(replace(capture, activity=(unsure,), holders=holders), View())
    opening = " ".join(text.partition("\n\n")[0].split())
    assert "1.0 MiB" in opening
    assert opening.endswith("Nothing is provably lost.")
    assert " 2.0 MiB in " in text

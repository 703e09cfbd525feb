"""The report as people read it."""

import os
import pty
import random
import re
import shutil

import pytest
from harness import MEMTRACE, Running, Target, Tracer, build, library, memtrace, wait_until

from tracer.capture.callers import is_wrapper
from tracer.capture.stacks import Frame, Stack
from tracer.render.stack_text import stack_lines


@pytest.fixture(scope="module")
def report():
    command = build("stacks.cpp"), library("plugin.c", "libplugin.so")
    return memtrace("leaks", "-T", 100, "--", *command).stdout


def test_it_fits_a_hundred_columns_and_ends_with_advice(report):
    assert max(map(len, report.splitlines())) <= 100
    assert report.split("\n\n")[-1].startswith("Next: ")


def test_entries_are_headed_by_the_caller_above_the_wrappers(report):
    assert re.search(r"from queue::submit\(\) \(stacks.cpp:\d+\), by operator new", report)
    assert re.search(r"68.4 KiB in 1 block from queue::grow\(\)", report)


def test_recursion_is_folded_and_a_cut_is_explained(report):
    assert "... the frame above repeats 99 more times" in report
    assert "the stack is cut: it is deeper than 128 frames" in report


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


def test_a_hostile_name_stays_text(tmp_path):
    program = shutil.copy(build("family.c"), tmp_path / os.fsdecode(b"a\x1b[2J\n\xff\xc2\x9b"))
    result = memtrace("leaks", "--", program)
    assert r"a\x1b[2J\n\xff\x9b" in result.stdout
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_an_interval_prints_as_it_goes():
    with (
        Target(build("family.c")) as target,
        Tracer("leaks", "-i", 0.2, "-o", 0, "-p", target.pid) as tracer,
    ):
        wait_until(lambda: "Saw no allocation" in tracer.so_far())
        target.proceed("done")
        assert wait_until(lambda: "by_large_malloc" in tracer.so_far())


def test_a_terminal_gets_a_status_line():
    screen, terminal = pty.openpty()
    command = [*MEMTRACE, "leaks", "--", build("pairs.c"), 16, 1, 10**12]
    environment = os.environ | {"TERM": "xterm"}
    with Running(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment):
        os.write(screen, b"\n")
        shown = b""
        while not re.search(
            rb"\r\x1b\[J00:00:\d\d  [1-9][\d,]+ allocations/s  .* outstanding", shown
        ):
            shown += os.read(screen, 4096)
    assert b"Tracing the heap of pairs" in shown
    os.close(screen)
    os.close(terminal)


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

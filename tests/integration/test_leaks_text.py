"""The report as people read it."""

import os
import pty
import re
import shutil

import pytest
from harness import MEMTRACE, Running, Target, Tracer, build, library, memtrace, wait_until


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

"""The command line, as far as it needs no target."""

import os
import sys

import pytest
from harness import (
    ROOT,
    memtrace,
    output_of,
)

from tracer.process.proc.selection import script_name


def test_a_bug_is_reported_as_one():
    code = (
        "import tracer.render.heap_text as t; t.verdict = lambda *_: [][0]; import tracer.__main__"
    )
    result = output_of(sys.executable, "-c", code, "report", ROOT / "tests/samples/1-leaks.mtrace")
    message = " ".join(result.stderr.split())
    assert result.returncode == 1
    assert "a bug in memtrace" in message
    assert "IndexError: list index out of range, at render/heap_text.py:" in message
    assert "damaged" not in message


def test_shell_completion():
    environment = os.environ | {
        "_MEMTRACE_COMPLETE": "bash_complete",
        "COMP_WORDS": "memtrace leaks --fa",
        "COMP_CWORD": "2",
    }
    assert memtrace(env=environment).stdout == "plain,--fast\nplain,--fail-on\n"


@pytest.mark.parametrize(
    "command", ["leaks", "forkcrash", "spin", "syscalls", "rss", "report", "diff", "doctor"]
)
def test_each_help_has_an_example(command):
    assert f" memtrace {command}" in memtrace(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("python3.11 -u -W ignore /usr/bin/agent --fast", "agent"),
        ("python3 -m http.server", "http.server"),
        ("python3 -c pass", None),
        ("ruby3.1 -I lib /usr/bin/puppet agent", "puppet"),
        ("bash -e job.sh", "job.sh"),
        ("vim puppet", None),
    ],
)
def test_script_names(line, script):
    assert script_name(line.split()[0], line.split()) == script

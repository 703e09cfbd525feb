"""Nothing secret is recorded unless the user asks, and a capture's report owns up to the rest."""

import gzip
import platform
import re
import sys

import pytest
from harness import build, memtrace

CRASH = (
    "import os; os.access('/no/such/client-list', 0); [os.getppid() for _ in range(40)]; os.abort()"
)
SCRIPT = 'env PASSWORD=hunter2 "$@" --password=hunter2; true'


def trace(tmp_path, *arguments):
    """Returns all that was shown and saved."""
    saved, wrapper = tmp_path / "saved", tmp_path / "wrapper"
    wrapper.write_text(SCRIPT)
    result = memtrace(*arguments, "-w", saved, "--", "sh", wrapper, "sh", "-c", "kill -SEGV $$")
    later = memtrace("report", "--json", saved)
    assert result.returncode == 0
    assert later.returncode == 0
    return result.stdout + later.stdout + gzip.decompress(saved.read_bytes()).decode()


@pytest.mark.parametrize("command", [("forkcrash",), ("syscalls", "-f")], ids=" ".join)
def test_the_arguments_of_an_exec_are_only_counted(tmp_path, command):
    everything = trace(tmp_path, *command)
    assert re.search(r'execve\(\\?"[/\w]*/sh\\?", \[/\* 4 arguments \*/\]', everything)
    assert "hunter2" not in everything


@pytest.mark.parametrize("command", [("forkcrash",), ("syscalls", "-f")], ids=" ".join)
def test_unless_they_are_asked_for(tmp_path, command):
    assert "--password=hunter2" in trace(tmp_path, *command, "--payloads")


@pytest.mark.parametrize("command", [("leaks", "-f"), ("rss", "--stacks"), ("spin",)], ids=" ".join)
def test_no_other_command_saves_them(tmp_path, command):
    assert "hunter2" not in trace(tmp_path, *command)


def test_the_report_names_what_else_the_capture_holds(tmp_path):
    command = ("--", sys.executable, "-c", CRASH)
    assert "client-list" not in memtrace("forkcrash", *command).stdout
    live = memtrace("forkcrash", "-w", tmp_path / "saved", *command).stdout
    assert b"client-list" in gzip.decompress((tmp_path / "saved").read_bytes())
    for text in (live, memtrace("report", tmp_path / "saved").stdout):
        assert "/no/such/client-list" in text
        assert platform.node() in text


def test_the_folders_of_the_modules_are_disclosed(tmp_path):
    result = memtrace("leaks", "-w", tmp_path / "saved", "--", build("family.c"))
    assert "/usr/lib/x86_64-linux-gnu" in result.stdout.partition("Also saved")[2]

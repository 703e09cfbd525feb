"""Saved captures are checked, filtered and written out, with no root."""

from dataclasses import replace

import pytest
from harness import (
    ROOT,
    memtrace,
)

from tracer.capture.format.file import to_bytes
from tracer.capture.format.opening import open_capture
from tracer.capture.model.run import Dropped


@pytest.mark.parametrize("command", ["report", "diff"])
def test_output_never_overwrites_a_capture(tmp_path, command):
    source, other = ROOT / "tests/samples/1-leaks.mtrace", tmp_path / "night.html"
    other.write_bytes(source.read_bytes())
    result = memtrace(command, *[source] * (1 + (command == "diff")), "-o", other)
    assert result.returncode == 1
    assert "is a capture" in result.stderr
    assert other.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("command", ["forkcrash", "spin", "syscalls"])
def test_a_capture_with_drops(tmp_path, command):
    capture = open_capture(ROOT / f"tests/samples/1-{command}.mtrace")
    findings = {"forkcrash": "crashes", "spin": "spins", "syscalls": "double_closes"}[command]
    for events, status in ((0, 0), (1, 1)):
        run = replace(capture.run, dropped=Dropped(events=events))
        (tmp_path / "saved").write_bytes(to_bytes(replace(capture, run=run, **{findings: ()})))
        assert memtrace("report", "--check", tmp_path / "saved").returncode == status


@pytest.mark.parametrize("form", ["text", "html"])
@pytest.mark.parametrize("command", ["report", "diff"])
def test_a_filter_is_mentioned_once(command, form):
    files = [ROOT / "tests/samples/1-leaks.mtrace"] * (1 + (command == "diff"))
    result = memtrace(command, *files, "--focus", "main", "--ignore", "lose", "--format", form)
    assert " ".join(result.stdout.split()).count("--ignore leave out") == 1


def test_a_filter_says_if_there_are_no_stacks(tmp_path):
    capture = open_capture(ROOT / "tests/samples/1-rss.mtrace").with_items(())
    (tmp_path / "saved").write_bytes(to_bytes(capture))
    result = memtrace("report", tmp_path / "saved", "--focus", "main")
    assert result.stdout.startswith("There are no stacks for --focus")

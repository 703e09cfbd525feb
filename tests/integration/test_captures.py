"""Captures are saved safely, and show later what the live command showed."""

import gzip
import json
import os
import signal
import subprocess

import pytest
from harness import (
    MEMTRACE,
    NOBODY,
    SAMPLES,
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    output_of,
    report_of,
    wait_until,
)

from tracer.capture.format.opening import open_capture


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ["leaks", "-a", "--", build("lost.c")],
        lambda: ["forkcrash", "--", build("forks.c"), "bad-free", 3],
        lambda: ["spin", "-d", 2, "--", build("spins.c"), "fault"],
        lambda: ["syscalls", "-k", "--", "cat", "/missing"],
        lambda: ["rss", "--stacks", "--", build("growth.c"), "touches"],
    ],
    ids=["leaks", "forkcrash", "spin", "syscalls", "rss"],
)
def test_a_report_equals_the_live_one(tmp_path, arguments):
    command, *rest = arguments()
    with Tracer(
        command, "--json", "-w", tmp_path / "saved", *rest, stdin=subprocess.DEVNULL
    ) as tracer:
        tracer.process.wait()
        live = json.loads(tracer.so_far())
    assert report_of("report", tmp_path / "saved") == live
    assert live.get("stacks") or live.get("crashes") or live.get("spins") or live["calls"]
    for form in ("text", "top", "folded", "html", "pprof"):
        result = memtrace("report", tmp_path / "saved", "--format", form, "-o", tmp_path / form)
        assert result.stderr == ""
        assert (tmp_path / form).stat().st_size > 0


def is_within(old, new):
    """Later versions may add keys, and change none."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new, strict=True))
    return old == new


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_released_capture_opens_whole_for_any_user(sample):
    """Never change or regenerate these files."""
    result = output_of(*NOBODY, *MEMTRACE, "report", "--json", sample)
    assert is_within(
        json.loads(gzip.decompress(sample.with_suffix(".json.gz").read_bytes())),
        json.loads(result.stdout),
    )
    assert "Next: " in memtrace("report", sample).stdout


def test_owner_mode_and_force(tmp_path):
    path, sudo = tmp_path / "saved", os.environ | {"SUDO_UID": "1234", "SUDO_GID": "5678"}
    assert memtrace("leaks", "-w", path, "--", "true", env=sudo).returncode == 0
    status, content = path.stat(), path.read_bytes()
    assert status.st_mode & 0o777 == 0o600
    assert status.st_uid == 1234
    assert status.st_gid == 5678
    refused = memtrace("leaks", "-w", path, "--", "true")
    assert refused.returncode == 1
    assert "--force" in refused.stderr
    assert path.read_bytes() == content
    assert memtrace("leaks", "--force", "-w", path, "--", "true").returncode == 0
    assert path.read_bytes() != content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("path", ["/no/such/folder/x", "/proc/x", "/dev/null", "/tmp"])
def test_an_unwritable_path_is_refused_before_tracing(tmp_path, path):
    result = memtrace("leaks", "--force", "-w", path, "--", "touch", tmp_path / "ran")
    assert result.returncode == 1
    assert "Tracing" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_still_leaves_the_report(tmp_path):
    script = 'mount -t tmpfs -o size=4k none "$0"; head -c 4096 /dev/zero >"$0/full"; exec "$@"'
    command = [*MEMTRACE, "leaks", "-w", tmp_path / "saved", "--", build("family.c")]
    result = output_of("unshare", "--mount", "sh", "-c", script, tmp_path, *command)
    assert result.returncode == 1
    assert "by_large_malloc" in result.stdout
    assert "No space" in result.stderr


def test_a_killed_trace_keeps_its_last_interval(tmp_path):
    path = tmp_path / "saved"
    with (
        Target(build("family.c")) as target,
        Tracer("leaks", "-o", 0, "-i", 0.2, "-w", path, "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        wait_until(lambda: path.exists() and len(open_capture(path).holders) > 11)
        tracer.stop(signal.SIGKILL, status=-signal.SIGKILL)
    assert held_by(report_of("report", path), "by_malloc") == (1313, 101)

"""Captures are saved safely, and show later what the live command showed."""

import gzip
import json
import os
import random
import signal
import subprocess

import pytest
from harness import (
    MEMTRACE,
    NOBODY,
    ROOT,
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    output_of,
    report_of,
    wait_until,
)

from tracer.capture.opening import open_capture
from tracer.errors import MemtraceError

SAMPLES = sorted((ROOT / "tests/samples").glob("*.mtrace"))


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
        assert (result.stderr, (tmp_path / form).stat().st_size > 0) == ("", True)


def is_within(old, new):
    """Later versions may add keys, and change none."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_there_is_a_released_sample_of_each_command():
    assert {each.stem for each in SAMPLES} >= {
        f"1-{name}" for name in ("leaks", "forkcrash", "spin", "syscalls", "rss")
    }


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
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o600, 1234, 5678)
    refused = memtrace("leaks", "-w", path, "--", "true")
    assert (refused.returncode, "--force" in refused.stderr, path.read_bytes()) == (
        1,
        True,
        content,
    )
    assert memtrace("leaks", "--force", "-w", path, "--", "true").returncode == 0
    assert (path.read_bytes() != content, list(tmp_path.iterdir())) == (True, [path])


@pytest.mark.parametrize("path", ["/no/such/folder/x", "/proc/x", "/dev/null", "/tmp"])
def test_an_unwritable_path_is_refused_before_tracing(tmp_path, path):
    result = memtrace("leaks", "--force", "-w", path, "--", "touch", tmp_path / "ran")
    assert (result.returncode, "Tracing" in result.stderr, list(tmp_path.iterdir())) == (
        1,
        False,
        [],
    )


def test_a_full_disk_still_leaves_the_report(tmp_path):
    script = 'mount -t tmpfs -o size=4k none "$0"; head -c 4096 /dev/zero >"$0/full"; exec "$@"'
    command = [*MEMTRACE, "leaks", "-w", tmp_path / "saved", "--", build("family.c")]
    result = output_of("unshare", "--mount", "sh", "-c", script, tmp_path, *command)
    assert (result.returncode, "by_large_malloc" in result.stdout, "No space" in result.stderr) == (
        1,
        True,
        True,
    )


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


def with_header(**changes):
    header, _, body = gzip.decompress(SAMPLES[0].read_bytes()).partition(b"\n")
    return gzip.compress(json.dumps(json.loads(header) | changes).encode() + b"\n" + body)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (lambda: SAMPLES[0].read_bytes()[:-9], "cut short"),
        (lambda: SAMPLES[0].read_bytes()[:12], "cut short"),
        (lambda: b"", "neither a memtrace capture"),
        (lambda: b"\x80\x04cos\nsystem\n.", "neither a memtrace capture"),
        (lambda: gzip.compress(b"hello"), "neither a memtrace capture"),
        (lambda: with_header(version=99), "newer memtrace"),
        (lambda: with_header(bytes=10**12), "the limit is 256.0 MiB"),
        (lambda: with_header(bytes=10), "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, phrase):
    (tmp_path / "bad").write_bytes(content())
    result = memtrace("report", tmp_path / "bad")
    assert (result.returncode, result.stdout, phrase in " ".join(result.stderr.split())) == (
        1,
        "",
        True,
    )


def test_any_damage_is_refused_or_shown(tmp_path):
    from tracer.cli.report import report

    generator, outcomes = random.Random(12), set()
    oddities = [None, -1, 10**30, 1e400, "\x1b[2J", [], {}, True, 99999]

    def damage(value):
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if isinstance(value[key], dict | list) and value[key] and generator.random() < 0.9:
            damage(value[key])
        else:
            value[key] = generator.choice(oddities)

    for _ in range(500):
        header, tables = map(
            json.loads, gzip.decompress(generator.choice(SAMPLES).read_bytes()).splitlines()
        )
        damage(tables if generator.random() < 0.2 else tables["capture"])
        body = json.dumps(tables).encode()
        (tmp_path / "bad").write_bytes(
            gzip.compress(json.dumps(header | {"bytes": len(body)}).encode() + b"\n" + body)
        )
        try:
            form = generator.choice(("text", "json", "top", "html", "folded", "pprof"))
            report.main(
                [str(tmp_path / "bad"), "--format", form, "-o", str(tmp_path / "out")],
                standalone_mode=False,
            )
            assert form == "pprof" or "\x1b" not in (tmp_path / "out").read_text()
            outcomes.add("shown")
        except MemtraceError:
            outcomes.add("refused")
    assert outcomes == {"shown", "refused"}

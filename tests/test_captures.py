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
from tracer.cli.diff import diff
from tracer.cli.report import report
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


ODDITIES = [
    None,
    -1,
    0,
    10**18,
    2**63,
    10**30,
    1e400,
    -1e18,
    "",
    "\udcff",
    "\x1b[2J",
    [],
    {},
    True,
    99999,
]


def damage(value, generator):
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and generator.random() < 0.9:
        damage(value[key], generator)
    elif generator.random() < 0.15:
        del value[key]
    else:
        value[key] = generator.choice(ODDITIES)


def outcome(path, generator, original):
    """Any exception but a refusal is a bug, and fails the test."""
    out, is_diff = path.with_name("out"), generator.random() < 0.2
    form = generator.choice(
        ("text", "json", "html", "top", "folded", "pprof")[: 3 if is_diff else 6]
    )
    files = generator.sample([original, path], 2) if is_diff else [path]
    try:
        arguments = [*map(str, files), "--format", form, "-o", str(out)]
        (diff if is_diff else report).main(arguments, standalone_mode=False)
    except MemtraceError:
        return "refused"
    assert form == "pprof" or "\x1b" not in out.read_text()
    return "shown"


def damaged_capture(path, generator):
    sample = generator.choice(SAMPLES)
    header, tables = map(json.loads, gzip.decompress(sample.read_bytes()).splitlines())
    damage(generator.choices([header, tables, tables["capture"]], [1, 4, 15])[0], generator)
    body = json.dumps(tables).encode()
    path.write_bytes(
        gzip.compress(json.dumps(header | {"bytes": len(body)}).encode() + b"\n" + body)
    )
    return outcome(path, generator, sample)


def test_any_damage_is_refused_or_shown(tmp_path):
    generator = random.Random(12)
    outcomes = {damaged_capture(tmp_path / "bad", generator) for _ in range(1000)}
    assert outcomes == {"shown", "refused"}


TEXT_PROFILE = b"""heap profile: 1: 64 [2: 128] @ heap/1048576
1: 64 [2: 128] @ 0x401000 0x402000
#\t0x400fff\tmain.grow+0x1f\t/src/main.go:12
"""


@pytest.mark.parametrize("is_text", [False, True])
def test_so_is_any_damage_to_a_profile(tmp_path, is_text, times=300):
    generator, path, outcomes = random.Random(13), tmp_path / "bad", set()
    memtrace("report", ROOT / "tests/samples/1-leaks.mtrace", "--format", "pprof", "-o", path)
    whole = TEXT_PROFILE if is_text else gzip.decompress(path.read_bytes())
    for _ in range(times):
        content = bytearray(whole)
        for _ in range(generator.choice((1, 3))):
            at = generator.randrange(len(content))
            content[at : at + 1] = generator.choice(
                (b"", b"0", b"\xff", b"9" * 30, generator.randbytes(1))
            )
        path.write_bytes(content)
        outcomes.add(outcome(path, generator, ROOT / "tests/samples/1-leaks.mtrace"))
    assert outcomes == {"shown", "refused"}

"""A released capture opens whole, and a damaged file is refused or shown."""

import gzip
import json
import random

import pytest
from harness import (
    ROOT,
    SAMPLES,
    memtrace,
)

from tracer.capture.model.kinds import KINDS
from tracer.cli.commands.diff import diff
from tracer.cli.commands.report import report
from tracer.errors import MemtraceError


def test_there_is_a_released_sample_of_each_command():
    assert {each.stem for each in SAMPLES} >= {
        f"1-{name}" for name in ("leaks", "forkcrash", "spin", "syscalls", "rss")
    } | {f"2-{name}" for name in KINDS}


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
        (lambda: with_header(command="future"), "this memtrace lacks: future"),
        (lambda: with_header(bytes=10), "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, phrase):
    (tmp_path / "bad").write_bytes(content())
    result = memtrace("report", tmp_path / "bad")
    assert result.returncode == 1
    assert result.stdout == ""
    assert phrase in " ".join(result.stderr.split())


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

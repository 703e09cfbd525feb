"""Who grows, how fast, in what memory, and by which code."""

import contextlib
import json
import os
import pty
import shutil
import uuid

import pytest
from harness import (
    MEMTRACE,
    NOBODY,
    Running,
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    output_of,
    report_of,
    wait_until,
)

MB = 2**20


def test_verdicts_rates_and_kinds(tmp_path):
    ways = ("heap", "anonymous", "shared", "step", "noise", "flat")
    with contextlib.ExitStack() as stack:
        targets = {how: stack.enter_context(Target(build("growth.c"), how)) for how in ways}
        pids = ",".join(str(each.pid) for each in targets.values())
        with Tracer(
            "rss", "--json", "--check", "-d", 6, "-p", pids, "-w", tmp_path / "rss"
        ) as tracer:
            for target in targets.values():
                print(file=target.process.stdin, flush=True)
            found = {each["pid"]: each for each in json.loads(tracer.wait(status=3))["footprints"]}
        witness = int(output_of("ps", "-o", "rss=", "-p", targets["step"].pid).stdout) * 1024
    assert found[targets["step"].pid]["rss"][-1] == pytest.approx(witness, rel=0.02)
    for how, target in targets.items():
        footprint = found[target.pid]
        assert footprint["verdict"] == ("growing" if how in ways[:3] else "steady"), how
        if how in ways[:3]:
            assert footprint["bytes_per_hour"] == pytest.approx(2e6 * 3600, rel=0.2)
            assert footprint["mappings"][0]["kind"] == how
    text = memtrace("report", tmp_path / "rss").stdout
    assert text.splitlines()[-1].startswith("Next: sudo memtrace ")
    assert max(map(len, text.splitlines())) <= 100
    assert "<polyline" in memtrace("report", tmp_path / "rss", "--format", "html").stdout
    assert "nothing changed" in memtrace("diff", tmp_path / "rss", tmp_path / "rss").stdout


def test_it_needs_neither_root_nor_bcc():
    script = 'mount -t tmpfs none /usr/lib/python3/dist-packages/bcc && exec "$@"'
    with Target(build("growth.c"), "flat") as roots:
        command = [
            *NOBODY,
            *MEMTRACE,
            "rss",
            "--json",
            "-p",
            roots.pid,
            "-d",
            0.5,
            "--",
            "sleep",
            60,
        ]
        result = output_of("unshare", "--mount", "sh", "-c", script, "-", *command)
    footprints = json.loads(result.stdout)["footprints"]
    assert sorted((each["name"], each["rss"][-1] > 0) for each in footprints) == [
        ("growth", True),
        ("sleep", True),
    ]


def test_a_restart_is_noted(tmp_path):
    program = shutil.copy(build("growth.c"), tmp_path / uuid.uuid4().hex[:12])
    with Target(program, "flat") as first, Tracer("rss", "-i", 0.2, "-n", program.name) as tracer:
        first.process.kill()
        with Target(program, "flat") as second:
            wait_until(lambda: f"earlier pid {first.pid}" in tracer.so_far())
            assert str(second.pid) in tracer.stop().rpartition("verdict")[2]


def test_the_table_is_redrawn_in_place():
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with Running(
        [*MEMTRACE, "rss", "--", "sleep", 60], stderr=terminal, stdout=terminal, env=environment
    ):
        shown = b""
        while b"\x1b[2A\r\x1b[J" not in shown:
            shown += os.read(screen, 4096)
    assert b"verdict" in shown
    os.close(screen)
    os.close(terminal)


def assert_touches(report):
    expected = {
        "fills_pool": 13,
        "fills_huge_pages": 20,
        "gives_back": 2,
        "only_reads": 0,
        "reads_a_file": 3,
    }
    found = {name: held_by(report, name)[0] / MB for name in expected}
    assert found == pytest.approx(expected, abs=0.1)
    assert {stack["source"] for stack in report["stacks"]} == {"faults"}
    assert all(stack["complete"] for stack in report["stacks"] if stack["bytes"] > MB)


def test_stacks_of_the_pages_that_stay():
    with (
        Target(build("growth.c"), "touches") as target,
        Tracer("rss", "--stacks", "--json", "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        report = tracer.report()
    assert_touches(report)
    rss = report["footprints"][0]["rss"]
    assert sum(stack["bytes"] for stack in report["stacks"]) == pytest.approx(
        rss[-1] - rss[0], rel=0.03
    )


def test_stacks_of_a_launched_command():
    assert_touches(report_of("rss", "--stacks", "--", build("growth.c"), "touches"))

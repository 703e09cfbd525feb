"""What a trace has seen outlasts the target's end, a lost reader and a full capture."""

import json
import subprocess
from dataclasses import replace

import pytest
from harness import (
    MEMTRACE,
    ROOT,
    Running,
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    output_of,
    report_of,
    stacks_with,
    wait_until,
)

from tracer.capture import file
from tracer.capture.heap import Block
from tracer.capture.opening import open_capture
from tracer.capture.signals import describe_ending

BLOCK = 65536
LEAKS, FAULTS = ("leaks",), ("rss", "--stacks")


def grow(tracing, seconds, ending, saved):
    """Returns the text of the report."""
    with (
        Target(build("grower.c"), seconds, ending) as target,
        Tracer(*tracing, "-w", saved, "-p", target.pid) as tracer,
    ):
        if target.proceed() == "reloaded":
            return " ".join(tracer.stop().split())
        return " ".join(tracer.wait().split())


@pytest.mark.parametrize("ending", ["kill", "exec"])
@pytest.mark.parametrize("tracing", [LEAKS, FAULTS], ids=" ".join)
def test_what_a_target_held_just_before_its_end(tmp_path, tracing, ending):
    opening = grow(tracing, 3.2, ending, tmp_path / "saved")[:400]
    report = report_of("report", tmp_path / "saved")
    assert held_by(report, "handle")[0] == pytest.approx(320 * BLOCK, rel=0.02)
    largest = max(stacks_with(report, "handle"), key=lambda stack: stack["bytes"])
    assert largest["verdict"] == "growing"
    assert largest["before_exec"] == (1 if ending == "exec" else None)
    assert ("called exec" if ending == "exec" else "was killed by SIGKILL") in opening


@pytest.mark.parametrize("tracing", [LEAKS, FAULTS], ids=" ".join)
@pytest.mark.parametrize("ending", ["kill", "exec"])
def test_so_for_a_launched_command(tracing, ending):
    report = report_of(*tracing, "--", build("grower.c"), 0.1, ending)
    assert held_by(report, "handle")[0] == pytest.approx(10 * BLOCK, rel=0.1)


def test_plain_rss_keeps_the_growth_before_an_exec(tmp_path):
    grow(("rss",), 3.6, "exec", tmp_path / "saved")
    before, after = sorted(
        report_of("report", tmp_path / "saved")["footprints"], key=lambda each: each["times"]
    )
    assert (before["verdict"], before["has_execed"]) == ("growing", True)
    assert after["rss"][-1] < before["rss"][-1] / 5


def test_an_ending_is_told_in_words():
    assert describe_ending(9, is_oom_victim=True) == "was killed by SIGKILL from the OOM killer"
    assert describe_ending(0x8B) == "was killed by SIGSEGV"
    assert describe_ending(7 << 8) == "exited with status 7"


@pytest.mark.parametrize(
    ("redirection", "status"), [("| true", 0), (">&-", 0), (">/dev/full", 1)], ids=str
)
def test_a_trace_that_saves_goes_on_with_no_reader(tmp_path, redirection, status):
    with Target(build("ticker.c"), "plain") as target:
        target.proceed("ticking")
        command = (*MEMTRACE, "leaks", "-i", 0.1, "-d", 1, "-w", tmp_path / "saved")
        script = f'"$@" -p {target.pid} {redirection}'
        result = output_of("bash", "-o", "pipefail", "-c", script, "-", *command)
    capture = open_capture(tmp_path / "saved")
    assert result.returncode == status, result.stderr
    assert capture.run.duration >= 1
    assert capture.activity[0].scan
    assert not capture.overloaded


def sample(command):
    return open_capture(ROOT / f"tests/samples/1-{command}.mtrace")


def saved_within(limit, capture, path, monkeypatch):
    monkeypatch.setattr(file, "MAX_BYTES", limit)
    path.write_bytes(file.to_bytes(capture))
    return open_capture(path)


def test_calls_that_do_not_fit_are_counted(tmp_path, monkeypatch):
    whole = sample("syscalls")
    whole = replace(whole, calls=whole.calls * 300, calls_not_kept=7)
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert 500 < len(kept.calls) < len(whole.calls)
    assert len(kept.calls) + kept.calls_not_kept == len(whole.calls) + 7
    assert kept.totals == whole.totals


def test_listed_blocks_go_before_any_stack(tmp_path, monkeypatch):
    whole = sample("leaks")
    blocks = tuple(Block(address, 8, 1) for address in range(2000))
    whole = replace(whole, holders=tuple(replace(each, blocks=blocks) for each in whole.holders))
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert sum(each.bytes for each in kept.holders) == sum(each.bytes for each in whole.holders)
    missing = 2000 * len(whole.holders) - sum(len(each.blocks) for each in kept.holders)
    assert f"addresses of {missing:,} blocks" in kept.run.notes[-1]


def test_the_stacks_that_matter_least_go_next(tmp_path, monkeypatch):
    whole = sample("leaks")
    steady = replace(whole.holders[0], lost_count=0, lost_bytes=0, blocks=(), is_growing=False)
    whole = replace(whole, holders=(*[steady] * 5000, *whole.holders))
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert len(kept.holders) + kept.run.dropped.stacks == len(whole.holders) > len(kept.holders)
    lost = [each for each in whole.holders if each.lost_count]
    assert lost and all(each in kept.holders for each in lost)


@pytest.mark.parametrize("command", ["report", "diff"])
def test_output_never_overwrites_a_capture(tmp_path, command):
    source, other = ROOT / "tests/samples/1-leaks.mtrace", tmp_path / "night.html"
    other.write_bytes(source.read_bytes())
    result = memtrace(command, *[source] * (1 + (command == "diff")), "-o", other)
    assert (result.returncode, "is a capture" in result.stderr) == (1, True)
    assert other.read_bytes() == source.read_bytes()


def test_a_stream_that_is_not_read_counts_what_it_lacks():
    code = "import tracer.cli.terminal as t; t._MAX_BACKLOG_BYTES = 10**5; import tracer.__main__"
    with Target(build("calls.c"), "time", 100_003) as target:
        command = [MEMTRACE[0], "-c", code, "syscalls", "-e", "getppid", "-p", target.pid]
        with Running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tracer:
            tracer.process.stderr.readline()
            for _ in range(3):
                target.proceed(), target.line()
            target.finish()
            wait_until(
                lambda: "bpf-prog" not in output_of("ls", "-l", f"/proc/{tracer.pid}/fd").stdout
            )
            text = tracer.process.stdout.read()
    dropped = text.partition("Dropped")[2].split()[0].replace(",", "")
    assert text.count(" getppid() = ") + int(dropped) >= 3 * 100_003
    assert "was not being read" in text


def test_the_json_of_a_killed_target_says_so():
    with (
        Target(build("grower.c"), 0.05, "kill") as target,
        Tracer("forkcrash", "--json", "-p", target.pid) as tracer,
    ):
        target.proceed()
        target.process.wait()
        assert json.loads(tracer.wait())["processes"][0]["ending"] == "was killed by SIGKILL"


def test_a_killed_child_of_a_daemon_goes_with_no_scan_and_keeps_its_figures():
    script = 'echo ready; read line; "$@"; echo gone; read line'
    with (
        Target("sh", "-c", script, "-", build("grower.c"), 0.1, "kill") as target,
        Tracer("leaks", "--json", "-f", "-p", target.pid) as tracer,
    ):
        target.proceed("ready")
        target.proceed("gone")
        report = tracer.report()
    assert held_by(report, "handle")[:2] == (10 * BLOCK, 10)
    (child,) = (each for each in report["activity"] if each["pid"] != target.pid)
    assert "it was killed" in child["not_scanned"]


def test_what_is_allocated_during_the_scan_is_not_reported():
    with Target(build("grower.c"), 30, "kill") as target:
        print(file=target.process.stdin, flush=True)
        report = report_of("leaks", "-a", "-o", 0, "-d", 1, "-p", target.pid)
    (stack,) = stacks_with(report, "handle")
    assert min(block["age"] for block in stack["blocks"]) > -0.05
    assert report["activity"][0]["peak"]["bytes"] <= stack["bytes"] * 1.2

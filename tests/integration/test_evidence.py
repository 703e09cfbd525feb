"""What a trace has seen outlasts the target's end, a lost reader and a full capture."""

import json
import subprocess

import pytest
from harness import (
    MEMTRACE,
    Running,
    Target,
    Tracer,
    build,
    held_by,
    output_of,
    report_of,
    stacks_with,
    wait_until,
)

from tracer.capture.format.opening import open_capture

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
    assert before["verdict"] == "growing"
    assert before["has_execed"] is True
    assert after["rss"][-1] < before["rss"][-1] / 5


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

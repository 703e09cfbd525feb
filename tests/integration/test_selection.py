"""Choosing processes by pid and by name, and launching a command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from harness import MEMTRACE, Running, Target, Tracer, build, held_by, memtrace, report_of


@pytest.fixture
def name():
    """Longer than the kernel's 15 bytes, and no other process's."""
    return f"{uuid.uuid4().hex[:12]}-scheduler"


def traced_pids(*selection):
    return sorted(each["pid"] for each in report_of("leaks", "-d", 0.05, *selection)["processes"])


def test_pid_lists():
    with Target(build("family.c")) as one, Target(build("family.c")) as two:
        both = sorted([one.pid, two.pid])
        assert traced_pids("-p", f"{one.pid},{two.pid}") == both
        assert traced_pids("-p", f"{two.pid} {one.pid}", "-p", one.pid) == both


def test_a_thread_id_means_its_process():
    code = "import threading as t; t.Thread(target=input).start(); print('ready', flush=True)"
    with Target(sys.executable, "-c", code) as target:
        tid = max(int(each.name) for each in Path(f"/proc/{target.pid}/task").iterdir())
        assert traced_pids("-p", tid) == [target.pid] != [tid]


def test_names_whole_cut_and_wild(tmp_path, name):
    with Target(shutil.copy(build("family.c"), tmp_path / name)) as target:
        for pattern in (name, name[:15], f"{name[:12]}*uler"):
            assert traced_pids("-n", pattern) == [target.pid]
        result = memtrace("leaks", "-n", f"{name}d")
        assert result.returncode == 1
        assert f"Near names: {name}" in result.stderr


def test_a_scripts_name(tmp_path, name):
    (tmp_path / name).write_text("print('ready', flush=True); input()")
    with Target(sys.executable, "-X", "utf8", tmp_path / name) as target:
        assert traced_pids("-n", name) == [target.pid]


def test_waiting_for_a_name(tmp_path, name):
    program = shutil.copy(build("family.c"), tmp_path / name)
    command = [*MEMTRACE, "leaks", "--json", "--wait", "-n", name]
    with Running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tracer:
        assert tracer.process.stderr.readline().startswith("Waiting")
        with Target(program) as target:
            assert tracer.process.stderr.readline().startswith("Tracing")
            target.finish()
        assert held_by(json.load(tracer.process.stdout), "by_malloc") == (1313, 101)


def test_a_launched_command_gets_the_same_start_as_untraced():
    script = "env | sort; grep -E '^Sig(Ign|Blk)' /proc/self/status; ulimit -n; ls /proc/self/fd"
    plain = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
    assert memtrace("leaks", "--", "sh", "-c", script).stdout.startswith(plain)


def test_json_is_alone_on_standard_output_and_the_ending_is_told():
    result = memtrace("leaks", "--json", "--", "sh", "-c", "echo hello; exit 7")
    assert "hello" in result.stderr
    assert json.loads(result.stdout)["processes"][0]["ending"] == "exited with status 7"


def test_a_launched_command_receives_its_signals():
    report = report_of("leaks", "--", "sh", "-c", "trap 'kill -ABRT $$' USR1; kill -USR1 $$")
    assert report["processes"][0]["ending"] == "was killed by SIGABRT"


def test_a_launched_command_ends_with_the_trace():
    pid = report_of("leaks", "-d", 0.1, "--", "sleep", 600)["processes"][0]["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_each_ending_signal_prints_the_report(number):
    with Target(build("family.c")) as target, Tracer("leaks", "-o", 0, "-p", target.pid) as tracer:
        target.proceed("done")
        assert "by_large_malloc" in tracer.stop(number)

"""The target waits for no scan, terminal or disk, and a scan can be watched and ended."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import MEMTRACE, SLOW_MEMORY, Running, Target, Tracer, build, wait_until

from tracer.capture.format.opening import open_capture
from tracer.process.proc import pages
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process, Stat, read_status
from tracer.process.ptrace.session import TooSlow
from tracer.process.ptrace.supervisor import PtraceSupervisor

# In milliseconds. The faults that these tests are about stop a target for a second or more.
NOTICEABLE = 400


def state_of(pid):
    return Stat.read(Path(f"/proc/{pid}")).state


def wait_for_ticks(target, count):
    """The ticker sleeps once in each tick."""

    def ticks():
        return int(read_status(Path(f"/proc/{target.pid}"))["voluntary_ctxt_switches"])

    enough = ticks() + count
    wait_until(lambda: ticks() >= enough)


def assert_no_stall(target):
    assert float(target.proceed()) < NOTICEABLE


@pytest.mark.parametrize(
    "command",
    [
        lambda: (build("ticker.c"), "sparse"),
        lambda: (build("ticker.c", "-fsanitize=address"), "plain"),
    ],
    ids=["a terabyte", "ASan"],
)
def test_untouched_memory_costs_neither_a_pause_nor_time(command):
    with Target(*command()) as target, Tracer("leaks", "--json", "-p", target.pid) as tracer:
        target.proceed("ticking")
        wait_for_ticks(target, 300)
        scan = tracer.report()["activity"][0]["scan"]
        assert_no_stall(target)
    assert scan["bytes"] < 2**28
    assert scan["seconds"] < 10


def test_both_ways_to_find_pages_agree(monkeypatch):
    with Target(build("ticker.c"), "sparse") as target:
        process = Process(target.pid)
        scanned = pages.touched_pages(process, read_mappings(process))
        monkeypatch.setattr(pages, "can_scan", lambda: False)
        assert pages.touched_pages(process, read_mappings(process)).tolist() == scanned.tolist()
    assert len(scanned) > 10


def test_a_pause_ends_on_time_whatever_memtrace_does():
    with Target(build("ticker.c"), "plain") as target:
        target.proceed("ticking")
        supervisor = PtraceSupervisor()
        with pytest.raises(TooSlow), supervisor.paused(Process(target.pid), [target.pid], 0.007):
            time.sleep(1)
        supervisor.close()
        assert_no_stall(target)


def test_a_long_scan_shows_progress_and_ctrl_c_ends_it():
    with (
        Target(build("ticker.c"), "large") as target,
        Tracer("leaks", "-o", 0, "-p", target.pid, code=SLOW_MEMORY) as tracer,
    ):
        target.proceed("ticking")
        wait_for_ticks(target, 200)
        tracer.process.send_signal(signal.SIGINT)
        assert tracer.process.stderr.readline().startswith("Scanning ticker")
        report = " ".join(tracer.stop().split())
        assert_no_stall(target)
    assert report.startswith("The scan for lost memory was interrupted.")
    assert "6.2 KiB in 64 blocks" in report


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP], ids=["Ctrl-Z", "SIGSTOP"])
def test_a_suspended_memtrace_holds_nobody_up(number):
    with (
        Target(build("ticker.c"), "forks") as target,
        Tracer("leaks", "--json", "-f", "-p", target.pid, job=True) as tracer,
    ):
        target.proceed("ticking")
        tracer.process.send_signal(number)
        wait_until(lambda: state_of(tracer.pid) == "T")
        wait_for_ticks(target, 1000)
        assert_no_stall(target)
        tracer.process.send_signal(signal.SIGCONT)
        report = json.loads(tracer.wait())
    assert any("late for" in gap for gap in report["gaps"])


def test_nor_does_a_launched_command_wait_for_it():
    with Tracer("leaks", "--", build("ticker.c"), "plain", stdin=subprocess.PIPE) as tracer:
        tracer.process.send_signal(signal.SIGSTOP)
        (command,) = (
            pid for pid in Process(tracer.pid).children() if Process(pid).name == "ticker"
        )
        wait_until(lambda: "ready" in tracer.so_far() or state_of(command) == "t")
        tracer.process.send_signal(signal.SIGCONT)
        wait_until(lambda: "ready" in tracer.so_far())
        tracer.process.send_signal(signal.SIGSTOP)
        tracer.process.stdin.close()
        assert wait_until(lambda: state_of(command) == "Z")


# The guard would free a target that is held up, and so hide the fault.
FOLLOW = ("-f", "--max-overhead", "off")


def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, bytes(2**16))
    return reader, writer


def test_output_that_nobody_reads_holds_nobody_up(tmp_path):
    reader, writer = full_pipe()
    saved = tmp_path / "saved"
    with Target(build("ticker.c"), "forks") as target:
        command = [*MEMTRACE, "leaks", *FOLLOW, "-i", 0.1, "-w", saved, "-p", target.pid]
        with Running(command, stdout=writer, stderr=writer):
            wait_until(saved.exists)
            target.proceed("ticking")
            wait_until(lambda: open_capture(saved).run.duration > 2)
            assert_no_stall(target)
    os.close(reader), os.close(writer)


STUCK_DISK = """
import os, time
from tracer.cli.main import main
sync, first = os.fsync, iter([True])
os.fsync = lambda file: sync(file) if next(first, False) else time.sleep(600)
main()
"""


def test_a_disk_that_hangs_holds_nobody_up(tmp_path):
    arguments = ("leaks", *FOLLOW, "-i", 0.1, "-w", tmp_path / "saved")
    with (
        Target(build("ticker.c"), "forks") as target,
        Tracer(*arguments, "-p", target.pid, code=STUCK_DISK) as tracer,
    ):
        target.proceed("ticking")
        wait_until(lambda: tracer.so_far().count("Next: ") > 15)
        assert_no_stall(target)
        wait_until(lambda: "exited" in tracer.so_far().rpartition("Allocator")[0])

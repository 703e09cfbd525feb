"""Each kind of loop is found, and honest work is not."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import (
    MEMTRACE,
    Running,
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    functions,
    output_of,
    redis,
    report_of,
    wait_until,
)

from tracer.process.proc.process import Process, read_status


def spin_of(how):
    with (
        Target(build("spins.c"), how) as parent,
        Tracer("spin", "--json", "-p", parent.pid) as tracer,
    ):
        child = int(float(parent.proceed()))
        tracer.wait_for_finding()
        report = tracer.report()
    assert_nothing_dropped(report)
    (spin,) = report["spins"]
    assert spin["pid"] == child
    assert spin["has_execed"] is False
    assert spin["complete"] is True
    assert "run_helper" in functions(spin["fork_frames"])
    assert [waiter["pid"] for waiter in spin["waiters"]] == [parent.pid]
    return spin


def test_mask_juggling():
    spin = spin_of("masks")
    assert spin["kind"] == "syscall"
    assert spin["blocked_signals"] == ["SIGTERM"]
    assert spin["sigterm"] == "blocked"
    assert spin["cycle"] == [
        "rt_sigprocmask(SIG_BLOCK, ~[RTMIN RT_1], [TERM], 8) = 0",
        "rt_sigprocmask(SIG_SETMASK, [TERM], NULL, 8) = 0",
    ]
    assert "juggle_masks" in functions(spin["frames"])
    assert spin["waiters"][0]["how"] == "wait4"
    assert spin["per_second"] > 1000


def test_reading_at_end_of_file():
    spin = spin_of("end-of-file")
    assert [call.partition("(")[0] for call in spin["cycle"]] == ["poll", "read"]
    assert spin["waiters"][0]["how"] == "read on its pipe"
    assert spin["sigterm"] == "default"


def test_a_failing_accept_even_if_it_is_logged():
    assert spin_of("accept")["cycle"][0].endswith("= -1 EMFILE")


def test_a_zero_time_out():
    assert spin_of("no-time-out")["cycle"] == ["poll(NULL, 0, 0) = 0 (Timeout)"]


def test_one_thread_of_several():
    spin = spin_of("thread")
    assert spin["cycle"] == ["sched_yield() = 0"]
    assert spin["tid"] != spin["pid"]


def test_a_cpu_loop():
    spin = spin_of("compute")
    assert spin["kind"] == "cpu"
    assert spin["cycle"] == []
    assert spin["function"] == "compute"
    assert spin["sigterm"] == "ignored"


def test_a_fault_loop():
    spin = spin_of("fault")
    assert spin["kind"] == "fault"
    assert spin["signal"] == "SIGSEGV"
    assert spin["fault_address"] == 8
    assert functions(spin["frames"])[:2] == ["fault", "spin"]


def test_a_thread_that_goes_on_to_another_loop():
    with (
        Target(build("spins.c"), "changes") as parent,
        Tracer("spin", "--json", "-d", 7.5, "-p", parent.pid) as tracer,
    ):
        parent.proceed()
        spins = json.loads(tracer.wait())["spins"]
    found = [(spin["function"], spin["ended_at"] is None) for spin in spins]
    assert found == [("warm_up", False), ("compute", True)]


def test_a_child_that_spins_already_with_sigterm_pending():
    with Target(build("spins.c"), "masks") as parent:
        child = int(float(parent.proceed()))
        wait_until(lambda: int(read_status(Path(f"/proc/{child}"))["SigBlk"], 16))
        os.kill(child, signal.SIGTERM)
        with Tracer("spin", "-d", 2, "-p", parent.pid) as tracer:
            report = " ".join(tracer.wait().split())
    assert f"spins ({child}), a child of spins ({parent.pid}), is spinning" in report
    assert "Only SIGKILL works. One is pending already" in report
    assert "it has not exec'd since its fork" in report


def test_with_no_target_it_finds_who_burns_cpu():
    script = f'echo | {build("spins.c")} compute >/dev/null & sleep 0.2; "$@"'
    private = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    result = output_of(*private, "sh", "-c", script, "-", *MEMTRACE, "spin", "--json")
    (spin,) = json.loads(result.stdout)["spins"]
    assert spin["name"] == "spins"
    assert spin["kind"] == "cpu"
    assert spin["pid"] < 20
    assert "No process is burning CPU" in output_of(*private, *MEMTRACE, "spin").stdout


def test_a_ruby_child_that_loops_before_exec():
    code = """
        require "fiddle"
        mask = Fiddle::Function.new(Fiddle::Handle::DEFAULT["sigprocmask"],
                                    [Fiddle::TYPE_INT, Fiddle::TYPE_VOIDP, Fiddle::TYPE_VOIDP],
                                    Fiddle::TYPE_INT, need_gvl: true)
        everything = "\\xff".b * 128
        $stdout.sync = true
        puts "ready"
        $stdin.gets
        child = fork { loop { mask.call(0, everything, nil) }; exec "true" }
        puts child
        Process.wait(child)
    """
    with Target("ruby", "-e", code) as parent, Tracer("spin", "--json", "-p", parent.pid) as tracer:
        child = int(parent.proceed())
        tracer.wait_for_finding()
        (spin,) = tracer.report()["spins"]
        # From Ruby 3.3, the child has a timer thread, and that would take the signal.
        fate = "blocked" if len(Process(child).threads()) == 1 else "caught"
    assert spin["pid"] == child
    assert spin["kind"] == "syscall"
    assert spin["sigterm"] == fate
    assert "SIGTERM" in spin["blocked_signals"]
    assert spin["cycle"][0].startswith("rt_sigprocmask(SIG_BLOCK, ")
    assert spin["waiters"][0]["pid"] == parent.pid
    assert any(frame["module"].startswith("libruby") for frame in spin["fork_frames"])


@pytest.mark.parametrize(
    "command",
    [
        ["dd", "if=/dev/zero", "of=/dev/null", "bs=1"],
        ["sh", "-c", "while :; do find /usr -xdev >/dev/null; done"],
        ["sleep", 600],
    ],
    ids=["dd", "find", "idle"],
)
def test_work_and_sleep_are_no_spin(command):
    with Running(command) as target:
        assert report_of("spin", "-d", 2.5, "-p", target.pid)["spins"] == []


def test_redis_under_load_is_no_spin(tmp_path):
    with redis(tmp_path) as (server, socket):
        load = ["redis-benchmark", "-s", socket, "-l", "-n", 10**8, "-t", "get", "-P", 16, "-c", 4]
        with (
            Running(load, stdout=subprocess.DEVNULL),
            Tracer("spin", "-d", 3, "-p", server.pid) as tracer,
        ):
            report = tracer.wait()
    assert report.startswith("No thread of redis-server")

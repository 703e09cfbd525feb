"""A busy process soon has its speed back, and a light one is never cut off."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
from harness import Running, Target, Tracer, build, libc_code, wait_until

ENDLESS = (16, 1, 10**12)
ON_ONE_CPU = ("taskset", "-c", min(os.sched_getaffinity(0)))


def start(target):
    print(file=target.process.stdin, flush=True)


def assert_cut_short(tracer):
    tracer.wait_for("down too much, and are off")
    report = " ".join(tracer.stop().split())
    assert "Tracing was cut short" in report.partition("Allocator")[0]
    assert "Tracing stopped early" in report
    assert "--fast" in report
    assert "LOST" not in report


@pytest.mark.parametrize("rivals", [0, 7])
def test_a_busy_target_is_let_go(rivals):
    """Among seven rivals it gets an eighth of a CPU, so the probes cannot take more than that."""
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(Target(*ON_ONE_CPU, build("pairs.c"), *ENDLESS))
        original = libc_code(target.pid)
        tracer = stack.enter_context(Tracer("leaks", "-p", target.pid))
        for _ in range(rivals):
            stack.enter_context(Running([*ON_ONE_CPU, "sh", "-c", "while :; do :; done"]))
        start(target)
        assert_cut_short(tracer)
        assert libc_code(target.pid) == original


def test_so_is_a_followed_child():
    script = 'echo ready; read line; "$@"; true'
    with (
        Target("sh", "-c", script, "-", build("pairs.c"), *ENDLESS) as target,
        Tracer("leaks", "-f", "-p", target.pid) as tracer,
    ):
        target.proceed("ready")
        start(target)
        assert_cut_short(tracer)


FORKS = """
import ctypes, os
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
input("ready\\n")
while True:
    if not os.fork():
        for _ in range(3000):
            libc.free(ctypes.c_void_p(libc.malloc(16)))
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("options", [(), ("-f",)], ids=str)
def test_so_is_a_daemon_whose_work_is_done_by_short_children(options):
    with (
        Target("/usr/bin/python3", "-c", FORKS) as target,
        Tracer("leaks", *options, "-p", target.pid) as tracer,
    ):
        start(target)
        assert_cut_short(tracer)


def test_even_while_memtrace_is_suspended():
    with Target(build("pairs.c"), *ENDLESS) as target:
        original = libc_code(target.pid)
        with Tracer("leaks", "-p", target.pid, job=True) as tracer:
            tracer.process.send_signal(signal.SIGTSTP)
            os.waitid(os.P_PID, tracer.pid, os.WSTOPPED)
            start(target)
            wait_until(lambda: libc_code(target.pid) == original)
            assert_cut_short(tracer)


def test_a_light_daemon_among_rivals_is_traced_to_the_end():
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(Target(*ON_ONE_CPU, build("ticker.c"), "plain"))
        tracer = stack.enter_context(Tracer("leaks", "-p", target.pid))
        for _ in range(7):
            stack.enter_context(Running([*ON_ONE_CPU, "sh", "-c", "while :; do :; done"]))
        target.proceed("ticking")
        time.sleep(2)
        assert "cut short" not in tracer.stop()


def test_one_short_burst_is_traced_to_the_end():
    with (
        Target(build("pairs.c"), 16, 1, 20_011) as target,
        Tracer("leaks", "-p", target.pid, stdin=subprocess.DEVNULL) as tracer,
    ):
        target.proceed()
        time.sleep(1)
        report = tracer.stop()
    assert "cut short" not in report
    assert "20,01" in report

"""Under each mode, every call that signal(7) lists ends as it does untraced, and as soon."""

import contextlib
import functools
import os
import signal
import tempfile
import time

import pytest
from harness import MEMTRACE, Target, Tracer, build, memtrace, wait_until

from tracer.arch.code import load_code
from tracer.memory.gate.mapping import prepare_injection
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.process import Process, Stat, any_thread_has, read_status
from tracer.process.ptrace.supervisor import PtraceSupervisor

# Past this, the kernel itself rounds the time-out of a socket up by as much as 256 ms.
SECONDS = 2
MAX_STRETCH = 0.1


@contextlib.contextmanager
def blocking(*arguments, prefix=()):
    command = (*prefix, build("blocking.c"), SECONDS, *arguments)
    with (
        tempfile.TemporaryDirectory() as folder,
        Target("unshare", "--ipc", *command, cwd=folder) as target,
    ):
        yield target


def outcomes(target):
    rows = [line.split() for line in iter(target.line, "done")]
    assert all(rows)
    return {name: (int(result), int(error), float(span)) for name, result, error, span in rows}


@functools.cache
def untraced():
    with blocking("signals") as target:
        target.proceed("waiting")
        return outcomes(target)


def assert_as_untraced(target):
    found, expected = outcomes(target), untraced()
    assert found.keys() == expected.keys()
    assert {name: each for name, each in found.items() if each[:2] != expected[name][:2]} == {}
    assert {
        name: span
        for name, (_, _, span) in found.items()
        if not SECONDS - MAX_STRETCH < span < max(SECONDS, expected[name][2]) + MAX_STRETCH
    } == {}


def test_untraced_each_call_waits_its_time_and_moves_all_its_data():
    assert len(untraced()) > 60
    assert [name for name, (result, _, span) in untraced().items() if result == -2] == []
    assert [name for name, (_, _, span) in untraced().items() if abs(span - SECONDS) > 0.5] == []


@pytest.mark.parametrize("options", [(), ("-f",), ("--fast",)], ids=str)
def test_a_launched_command_that_is_sent_ignored_signals(options):
    with blocking("signals", prefix=[*MEMTRACE, "leaks", *options, "--"]) as target:
        target.proceed("waiting")
        assert_as_untraced(target)


def test_under_rss_with_stacks():
    with blocking("signals", prefix=[*MEMTRACE, "rss", "--stacks", "--"]) as target:
        target.proceed("waiting")
        assert_as_untraced(target)


@pytest.mark.parametrize(
    "options", [(), ("--pause",), ("-f",), ("-f", "--pause"), ("--fast", "--sample", 1)], ids=str
)
def test_a_trace_that_ends_while_the_calls_wait(options):
    with blocking("signals") as target:
        with Tracer("leaks", "--max-overhead", "off", *options, "-p", target.pid) as tracer:
            target.proceed("waiting")
            time.sleep(0.4)
            tracer.stop()
        assert_as_untraced(target)


@pytest.mark.parametrize("option", ["-f", "--fast"])
def test_a_trace_that_starts_while_they_wait(option):
    with blocking("signals") as target:
        target.proceed("waiting")
        assert memtrace("leaks", option, "-d", 0.3, "-p", target.pid).returncode == 0
        assert_as_untraced(target)


def test_a_tracer_that_is_killed_while_they_wait():
    with blocking("signals") as target:
        with Tracer("leaks", "--max-overhead", "off", "-f", "-p", target.pid):
            target.proceed("waiting")
            time.sleep(0.5)
        assert_as_untraced(target)


@pytest.mark.parametrize("injects", [False, True], ids=["paused", "made to map a gate"])
def test_each_thread_is_stopped_in_its_call(injects):
    """That can happen to any call of a running thread, whatever memtrace meant to stop."""
    with blocking() as target, contextlib.closing(PtraceSupervisor()) as supervisor:
        process = Process(target.pid)
        gate = bytes(load_code("gate").labels["TOTAL_BYTES"])
        injection = prepare_injection(process, loaded_objects(process), gate)
        target.proceed("waiting")
        time.sleep(0.5)
        for tid in process.threads() * (1 if injects else 3):
            with supervisor.paused(process, [tid], 1) as hold:
                assert [each.tid for each in hold.threads] == [tid]
                assert not injects or supervisor.run_on(hold, tid, injection)
        supervisor.let_go()
        assert_as_untraced(target)


def test_a_long_pause_is_not_added_to_the_time_that_was_left():
    with blocking() as target, contextlib.closing(PtraceSupervisor()) as supervisor:
        process = Process(target.pid)
        target.proceed("waiting")
        with supervisor.paused(process, process.threads(), SECONDS):
            time.sleep(0.7)
        supervisor.let_go()
        assert_as_untraced(target)


ONE_WAIT = """
import ctypes, socket, struct, sys, time
one, other = socket.socketpair()
one.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 3, 0))
libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(64)
print("ready", flush=True)
start = time.monotonic()
if sys.argv[1] == "epoll_wait":
    result = libc.epoll_wait(libc.epoll_create1(0), buffer, 1, 3000)
else:
    result = libc.recv(one.fileno(), buffer, 1, 0)
print(result, ctypes.get_errno(), time.monotonic() - start, flush=True)
input()
"""


@pytest.mark.parametrize("call", ["epoll_wait", "recv"])
def test_the_gate_is_mapped_by_the_only_thread_late_in_its_wait(call):
    command = ("/usr/bin/python3", "-c", ONE_WAIT, call)
    with Target(*command) as plain, Target(*command) as traced:
        time.sleep(0.5)
        assert memtrace("leaks", "--fast", "-d", 0.1, "-p", traced.pid).returncode == 0
        (*expected, span), (*found, traced_span) = plain.line().split(), traced.line().split()
        assert found == expected
        assert 3 <= float(traced_span) < float(span) + MAX_STRETCH
        wait_until(lambda: not any_thread_has(Process(traced.pid), "TracerPid"))


def test_a_signal_that_another_thread_takes_first():
    """While one thread is stopped at a clone, the kernel wakes another for an ignored SIGCHLD."""
    with (
        Target(build("delicate.c"), "clones-amid-signals") as target,
        Tracer("leaks", "--max-overhead", "off", "-f", "-p", target.pid),
    ):
        target.proceed("done")


TAKES_THE_CPU = """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print("ready", flush=True)
end = time.monotonic() + 0.4
while time.monotonic() < end:
    pass
"""


@pytest.mark.parametrize("call", ["epoll_wait", "recv"])
def test_a_thread_that_a_signal_has_woken_but_that_has_yet_to_run(call):
    """The signal was queued only because of ptrace, so the supervisor must stay to see it stop."""
    python = ("taskset", "-c", min(os.sched_getaffinity(0)), "/usr/bin/python3", "-c")
    with (
        Target(*python, ONE_WAIT, call) as target,
        contextlib.closing(PtraceSupervisor()) as supervisor,
    ):
        process = Process(target.pid)
        wait_until(lambda: Stat.read(process.folder).state == "S")
        with supervisor.paused(process, [], 1):
            pass
        with Target(*python, TAKES_THE_CPU):
            os.kill(target.pid, signal.SIGURG)
            supervisor.let_go()
        result, error, _ = target.line().split()
        assert result == {"epoll_wait": "0", "recv": "-1"}[call]
        assert error == {"epoll_wait": "0", "recv": "11"}[call]
        wait_until(lambda: not any_thread_has(process, "TracerPid"))


def test_no_thread_is_let_go_while_a_call_of_another_is_seen_through():
    """The SIGCHLD for a thread that is stopped would fail the call of one that is not traced."""
    with blocking("signals") as target, contextlib.closing(PtraceSupervisor()) as supervisor:
        process = Process(target.pid)
        target.proceed("waiting")
        with supervisor.paused(process, [], 1):
            time.sleep(0.3)
        supervisor.let_go()
        time.sleep(0.4)
        folders = (process.folder / f"task/{tid}" for tid in process.threads())
        assert "0" not in {read_status(folder)["TracerPid"] for folder in folders}
        assert_as_untraced(target)

"""Programs that a careless pause, ptrace or scan would disturb, or accuse of a leak."""

import subprocess

import pytest
from harness import Target, Tracer, build, held_by, memtrace, report_of, trace_heap, words

from tracer.process.proc.process import Process, any_thread_has


def delicate(how):
    return build("delicate.c"), how


@pytest.mark.parametrize(
    "how", ["thread-execs", "init-faults", "init-aborts", "init-traps", "init-is-signalled"]
)
def test_a_followed_child_ends_as_it_does_untraced(how):
    command = (build("under_ptrace.c"), how)
    untraced = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(untraced) > 0
    assert memtrace("leaks", "-f", "--", *command, timeout=20).stdout.startswith(untraced)


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$@"; sleep 0.3', "-")], ids=len)
def test_leak_sanitizer_still_works(wrapper):
    command = (*wrapper, build("pairs.c", "-fsanitize=leak"), 16, 1, 1)
    untraced = subprocess.run(words(*command), capture_output=True, input=b"", check=False)
    result = memtrace("leaks", "-f", "--", *command, input="")
    assert untraced.returncode == 0
    assert untraced.stderr == b""
    assert "fatal error" not in result.stderr
    assert "has LeakSanitizer" in " ".join(result.stdout.split())


def test_following_ends_cleanly_while_threads_are_in_vfork():
    with Target(*delicate("spawns")) as target:
        target.proceed("done")
        for _ in range(5):
            assert memtrace("leaks", "-f", "-d", 0.3, "-p", target.pid, timeout=30).returncode == 0
        assert not any_thread_has(Process(target.pid), "TracerPid")
        assert target.finish() == 0


@pytest.mark.parametrize("options", [(), ("--pause",)], ids=str)
def test_a_thread_that_cannot_stop_holds_nobody_up(options):
    (activity,) = trace_heap(*delicate("vfork"), options=options)["activity"]
    assert activity["scan"]["is_exact"] is True
    assert activity["scan"]["longest_pause"] < 1


def test_ignored_signals_neither_end_a_wait_nor_prolong_it_for_ever():
    result = memtrace("leaks", "--", *delicate("ignores-signals"))
    assert result.stdout.startswith("ready\ndone\n"), result.stdout


@pytest.mark.parametrize(("option", "status"), [("--fast", 1), ("-f", 0)])
def test_a_blocked_write_is_not_cut_short(option, status):
    with Target(*delicate("writes")) as target:
        target.proceed("writing")
        assert memtrace("leaks", option, "-d", 0.1, "-p", target.pid).returncode == status
        target.proceed("done")


@pytest.mark.parametrize("options", [(), ("--pause",), ("--fast",)], ids=str)
def test_nor_is_one_that_is_running(options):
    with Target(*delicate("keeps-writing")) as target:
        target.proceed("done")
        for _ in range(3):
            assert memtrace("leaks", *options, "-d", 0.2, "-p", target.pid).returncode == 0
        target.proceed("whole")


def test_nor_by_a_paused_scan():
    with (
        Target(*delicate("writes")) as target,
        Tracer("leaks", "--json", "--pause", "-p", target.pid) as tracer,
    ):
        target.proceed("writing")
        assert tracer.report()["activity"][0]["scan"]["is_exact"]
        target.proceed("done")


@pytest.mark.parametrize("how", ["coroutine", "alternate-stack"])
def test_frames_below_a_stack_in_a_local_array_are_roots(how):
    report = trace_heap(*delicate(how))
    assert held_by(report, "hold_and_switch") == (40, 1)
    assert held_by(report, "hold_and_switch", "lost_") == (0, 0)


def test_frees_are_seen_through_the_gate_after_the_main_thread_exits():
    report = report_of("leaks", "--fast", "--", *delicate("frees-after-main"))
    assert report["notes"] == []
    assert report["activity"][0]["frees"] > 20
    assert sum(stack["bytes"] for stack in report["stacks"] if stack["source"] == "heap") < 10**6


def test_an_exec_of_a_launched_command_is_noted():
    (note,) = report_of("leaks", "--", "sh", "-c", "exec /bin/true")["notes"]
    assert note.startswith("sh (")
    assert "called exec, which freed the " in note

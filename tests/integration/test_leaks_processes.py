"""Processes that fork, exec, lose their main thread or are confined."""

import json
import shutil
import uuid

import pytest
from harness import (
    Target,
    Tracer,
    announcing,
    build,
    example,
    held_by,
    libc_code,
    memtrace,
    report_of,
    stacks_with,
    trace_heap,
    wait_until,
)

LEAK = (10100, 101)


@pytest.mark.parametrize("how", ["main-has-exited", "drops-root", "many-threads", "seccomp"])
def test_an_unusual_process(how):
    report = trace_heap(build("lifecycle.c"), how)
    assert held_by(report, "leak") == LEAK
    assert held_by(report, "leak", "lost_") == LEAK


def test_tracing_goes_on_when_the_main_thread_exits():
    code = announcing("tracer.commands.leaks.attacher", "Attacher", "_on_thread_exit")
    with (
        Target(build("lifecycle.c"), "main-exits") as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid, code=code) as tracer,
    ):
        target.proceed("alone")
        tracer.wait_for("Called")
        target.proceed("done")
        assert held_by(tracer.report(), "leak") == LEAK


def test_an_attached_process_that_execs():
    code = announcing("tracer.commands.leaks.attacher", "Attacher", "attach")
    with (
        Target(build("lifecycle.c"), "execs", build("family.c", "-static")) as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid, code=code) as tracer,
    ):
        target.proceed("ready")
        tracer.wait_for("Called")
        target.proceed("done")
        report = tracer.report()
    assert held_by(report, "by_malloc") == (1313, 101)
    assert "called exec" in report["notes"][0]


def test_only_a_forked_child_leaks():
    report = trace_heap(build("lifecycle.c"), "child-leaks", options=("-f",))
    (stack,) = stacks_with(report, "leak")
    parent, child = report["processes"]
    assert stack["pid"] == child["pid"]
    assert stack["lost_bytes"] == 10100
    assert child["ending"] == "exited"
    assert child["pid"] != parent["pid"]


def test_following_through_a_shell_and_an_exec():
    script = f"{build('lifecycle.c')} child-execs {build('family.c')}; true"
    report = report_of("leaks", "-f", "--", "sh", "-c", script)
    assert held_by(report, "by_malloc", "lost_") == (1313, 101)


def test_without_follow_a_child_pays_nothing_lasting():
    with Target(build("lifecycle.c"), "child-stays") as target:
        original = libc_code(target.pid)
        with Tracer("leaks", "--json", "-o", 0, "-p", target.pid) as tracer:
            child = int(float(target.proceed()))
            wait_until(lambda: libc_code(child) == original)
            assert libc_code(target.pid) != original
            assert held_by(tracer.report(), "leak") == (0, 0)


def test_several_processes_give_one_report(tmp_path):
    prefix = uuid.uuid4().hex[:8]
    one, two = (
        shutil.copy(build("lifecycle.c"), tmp_path / f"{prefix}-{n}") for n in ("one", "two")
    )
    with (
        Target(one, "plain") as first,
        Target(two, "plain") as second,
        Tracer("leaks", "-o", 0, "-n", f"{prefix}*") as text,
        Tracer("leaks", "--json", "-o", 0, "-n", f"{prefix}*") as data,
    ):
        first.proceed("done")
        second.proceed("done")
        report, shown = json.loads(data.stop()), text.stop()
    found = {stack["pid"]: (stack["bytes"], stack["complete"]) for stack in report["stacks"]}
    assert found == {first.pid: (10100, True), second.pid: (10100, True)}
    assert shown.count(f"== {prefix}-") == 2


def test_a_wrappers_child_is_mentioned_and_ended():
    script = f"{example('leaky_daemon.c')}; true"
    # This returns only once nothing holds the command's output open.
    result = memtrace("leaks", "-d", 1, "-i", 0.6, "--", "sh", "-c", script, timeout=30)
    early, _, final = " ".join(result.stdout.split()).partition("Next: ")
    assert "That leaves out 1 child: -f traces those." in final
    assert "only the final report is scanned" in early
    assert "only the final report is scanned" not in final

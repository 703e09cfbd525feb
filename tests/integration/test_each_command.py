"""One trace of each command. scripts/test-kernel runs these on Debian's own kernel too."""

from harness import (
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    functions,
    held_by,
    memtrace,
    report_of,
    trace_heap,
)


def test_doctor():
    assert memtrace("doctor").stdout.startswith("This host can be traced.")


def test_leaks():
    report = trace_heap(build("lifecycle.c"), "plain")
    assert held_by(report, "leak", "lost_") == (10100, 101)
    assert report["stacks"][0]["complete"] is True
    assert_nothing_dropped(report)


def test_a_wait_under_ptrace():
    result = memtrace("leaks", "--", build("delicate.c"), "clones-amid-signals")
    assert result.stdout.startswith("ready\ndone\n"), result.stdout + result.stderr


def test_forkcrash():
    (crash,) = report_of("forkcrash", "--", build("forks.c"), "handler", 3, 3)["crashes"]
    assert crash["count"] == 1
    assert crash["phase"] == "atfork"
    assert crash["complete"] is True


def test_spin():
    with (
        Target(build("spins.c"), "masks") as parent,
        Tracer("spin", "--json", "-p", parent.pid) as tracer,
    ):
        parent.proceed()
        tracer.wait_for_finding()
        (spin,) = tracer.report()["spins"]
    assert len(spin["cycle"]) == 2
    assert "juggle_masks" in functions(spin["frames"])


def test_syscalls():
    calls = report_of("syscalls", "-e", "close", "--", "cat", "/etc/passwd")["calls"]
    assert "close(3</etc/passwd>) = 0" in [call["text"] for call in calls]


def test_rss():
    report = report_of("rss", "--stacks", "--", build("growth.c"), "touches")
    assert_nothing_dropped(report)
    assert held_by(report, "fills_pool")[0] == 13 * 2**20

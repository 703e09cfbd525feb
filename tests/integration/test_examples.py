"""The examples end as docs/incidents.md says they do."""

import pytest
from harness import (
    ROOT,
    Running,
    Target,
    Tracer,
    build_go,
    census_of,
    example,
    functions,
    memtrace,
    report_of,
    save_capture,
    stacks_with,
    wait_until,
)

from tracer.process.proc.process import Process, read_status


def test_the_leaky_daemon():
    with Running([example("leaky_daemon.c")]) as daemon:
        report = report_of("leaks", "-d", 1.5, "-p", daemon.pid)
    verdicts = [
        [each["verdict"] for each in stacks_with(report, name)]
        for name in ("report_failure", "remember_reply")
    ]
    assert verdicts == [["lost"], ["steady"]]


def test_the_job_queue(tmp_path):
    old, new = (
        save_capture(tmp_path / str(len(flags)), example("job_queue.cpp", *flags), 1000)
        for flags in ((), ("-DNEW_CLASSAD",))
    )
    opening = memtrace("diff", old, new, "--per", 1000).stdout.splitlines()[0]
    assert "costs 1,000 bytes more" in opening
    assert "ClassAd::Insert" in opening


@pytest.mark.parametrize(
    ("source", "command", "findings", "function"),
    [
        ("runaway_child.c", "spin", "spins", "close_sockets"),
        ("crashing_daemon.c", "forkcrash", "crashes", "forget_session"),
    ],
)
def test_the_failing_children(source, command, findings, function):
    with (
        Running([example(source)]) as daemon,
        Tracer(command, "--json", "-p", daemon.pid) as tracer,
    ):
        tracer.wait_for_finding()
        (finding,) = tracer.report()[findings]
    assert function in functions(finding["frames"])


def test_the_schedulers_two_copies_on_one_line_are_one_stack():
    with Running([build_go(package=ROOT / "examples/scheduler.go")]) as daemon:
        wait_until(lambda: int(read_status(Process(daemon.pid).folder)["VmRSS"].split()[0]) > 10**5)
        report = report_of("leaks", "-d", 1, "-p", daemon.pid)
    assert len(stacks_with(report, "main.(*Pod).DeepCopy")) == 1


def test_the_old_scheduler():
    with Target(example("old_scheduler.cpp")) as daemon:
        summary = census_of(daemon)["summary"]
    assert "job_queue in old_scheduler keeps 116.7 MiB of it: mostly 300,000 ClassAd" in summary
    assert "48.1 MiB of it is lost" in summary

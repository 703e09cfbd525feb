"""A service is traced as a whole: with the workers that it has, and those that it starts later."""

import json

import pytest
from harness import Target, Tracer, build, memtrace, report_of

# Each worker says "ready", and then finds its input closed.
MASTER = 'for n in 1 2 3; do "$@" </dev/null & done; read line'


@pytest.fixture(scope="module")
def master():
    with Target("sh", "-c", MASTER, "-", build("faults.c"), "sessions") as target:
        assert [target.line(), target.line()] == ["ready"] * 2
        yield target


def test_workers_are_included_or_else_mentioned(master):
    options = ("--json", "-d", 3.5, "-p", master.pid)
    with (
        Tracer("rss", *options) as alone,
        Tracer("rss", "-f", *options) as watched,
        Tracer("leaks", "-f", "--check", "--fail-on", "growth", *options) as traced,
    ):
        reports = [json.loads(each) for each in (watched.wait(), traced.wait(status=3))]
        assert "leaves its work to 3 children" in json.loads(alone.wait())["summary"]
    for report in reports:
        (finding,) = report["findings"]
        assert len(finding["pids"]) == 3
        assert report["summary"].startswith("3 faults processes")
    assert finding["function"] == "open_session"


@pytest.mark.parametrize("command", ["rss", "leaks", "spin", "forkcrash", "syscalls"])
def test_a_cgroup_has_those_below_it_and_those_that_come_later(tmp_path, command):
    """A folder stands in for one here. guest_only.py has a real one."""
    (below := tmp_path / "below").mkdir()
    with Target(build("growth.c"), "flat") as first, Target(build("growth.c"), "flat") as second:
        (tmp_path / "cgroup.procs").write_text(f"{first.pid}\n")
        with Tracer(command, "--json", "-d", 1.4, "--cgroup", tmp_path) as tracer:
            (below / "cgroup.procs").write_text(f"{second.pid}\n")
            report = json.loads(tracer.wait())
    assert [each["pid"] for each in report["processes"]] == [first.pid, second.pid]


def test_the_census_of_a_cgroup(tmp_path):
    with Target(build("growth.c"), "flat") as target:
        (tmp_path / "cgroup.procs").write_text(f"{target.pid}\n")
        assert report_of("heap", "--cgroup", tmp_path)["accounts"][0]["pid"] == target.pid


@pytest.mark.parametrize(
    ("option", "message"), [("--cgroup", "There is no cgroup"), ("--unit", "No unit named")]
)
def test_one_that_does_not_exist(option, message):
    result = memtrace("rss", option, "no-such-thing")
    assert result.returncode == 1
    assert message in result.stderr

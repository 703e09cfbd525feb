"""A saved census is shown, checked and compared."""

import json
import os

import pytest
from harness import Target, build, census_of, memtrace, report_of
from witnesses import pprof_top


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By the number of jobs: the live report, and its capture."""
    found = {}
    for jobs in (1000, 3000):
        path = tmp_path_factory.mktemp("census") / "saved"
        with Target(build("schedd.cpp"), jobs, 211) as target:
            found[jobs] = census_of(target, "-w", path), path
    return found


def test_a_report_equals_the_live_one(saved):
    live, path = saved[1000]
    assert report_of("report", path) == live


def test_each_format(saved, tmp_path):
    _, path = saved[1000]
    assert (
        "job_queue;std::map node;ClassAd 56000\n"
        in memtrace("report", path, "--format", "folded").stdout
    )
    assert "ClassAd" in memtrace("report", path, "--format", "top").stdout
    assert '"name":"job_queue"' in memtrace("report", path, "--format", "html").stdout
    memtrace("report", path, "--format", "pprof", "-o", tmp_path / "profile")
    assert pprof_top(tmp_path / "profile")["job_queue"][1] == 1000 * (56 + 56 + 56 + 24)


def test_a_filter_goes_by_type_and_holder(saved):
    (heap,) = report_of("report", saved[1000][1], "--focus", "job_queue", "--ignore", "Expression")[
        "heaps"
    ]
    assert {each["type"] for each in heap["groups"]} == {
        "std::map node",
        "ClassAd",
        "std::string buffer",
    }


@pytest.mark.parametrize(
    ("rules", "status"),
    [("type:net::Request", 3), ("type:net::*", 0), ("leak:Request\r\nTYPE:net::Session", 0)],
)
def test_suppressions_by_type(saved, tmp_path, rules, status):
    (tmp_path / "rules").write_text(rules)
    result = memtrace(
        "report", saved[1000][1], "--check", "--json", "--suppress", tmp_path / "rules"
    )
    assert result.returncode == status
    assert json.loads(result.stdout)["suppressed"][0]["count"] >= 2 * 211


def test_a_diff_by_type_and_holder(saved):
    old, new = saved[1000][1], saved[3000][1]
    report = report_of("diff", old, new, "--per", 1000)
    assert report["summary"].startswith("Each unit of work costs 384 bytes more")
    assert ": 2 more ClassAd" in report["summary"]
    assert report["summary"].endswith(", kept by job_queue.")
    (ads,) = (each for each in report["groups"] if each["type"] == "ClassAd")
    assert ads["count_per_unit_delta"] == 2
    assert report["holders"][0]["bytes_delta"] == 384_000
    assert memtrace("diff", "--check", old, new).returncode == 3
    assert memtrace("diff", "--check", new, new).returncode == 0
    assert '"mode":"diff"' in memtrace("diff", old, new, "--format", "html").stdout


def test_several_processes_open_with_the_worst(tmp_path):
    program = build("schedd.cpp", name=f"schedd-{os.getpid()}")
    with Target(program, 9000, 0), Target(program, 10, 1009) as leaky:
        report = report_of("heap", "-n", program.name)
    assert len(report["heaps"]) == 2
    assert report["summary"].startswith(f"{program.name} ({leaky.pid}) holds")

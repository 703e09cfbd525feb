"""A diff finds the function that changed, and nothing else."""

import shutil

import pytest
from harness import PROGRAMS, build, memtrace, report_of, save_capture


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return save_capture(tmp_path_factory.mktemp("diff") / "old", build("jobs.cpp", "-O0"), 1000)


@pytest.mark.parametrize(
    "flags", [("-O2",), ("-O3", "-flto"), ("-O1", "-fno-inline", "-no-pie")], ids=str
)
def test_a_rebuild_of_a_renamed_file_makes_no_difference(tmp_path, old, flags):
    source = shutil.copy(PROGRAMS / "jobs.cpp", tmp_path / "renamed.cpp")
    new = save_capture(tmp_path / "new", build(str(source), f"-I{PROGRAMS}", *flags), 1000)
    assert report_of("diff", "--check", "--threshold", "0", old, new)["stacks"] == []


def test_the_cost_of_each_job(tmp_path, old):
    new = save_capture(tmp_path / "new", build("jobs.cpp", "-DNEW"), 1000)
    (stack,) = report_of("diff", old, new)["stacks"]
    assert stack["bytes_delta"] == 1_000_000
    assert stack["count_delta"] == 0
    opening = " ".join(
        memtrace("diff", old, new, "--per", 1000).stdout.partition("\n\n")[0].split()
    )
    assert opening.startswith("Each unit of work costs 1,000 bytes more (+")
    assert "in ClassAd::Insert(unsigned long)" in opening

    statuses = [
        memtrace("diff", "--check", "--threshold", limit, *pair).returncode
        for limit, pair in (("10%", (old, new)), ("900%", (old, new)), ("10%", (new, old)))
    ]
    assert statuses == [3, 0, 0]
    assert '"mode":"diff"' in memtrace("diff", old, new, "--format", "html").stdout


def test_two_amounts_of_work(tmp_path, old):
    new = save_capture(tmp_path / "new", build("jobs.cpp", "-DNEW"), 3000)
    assert (
        report_of("diff", old, new, "--per", "1000,3000")["stacks"][0]["bytes_per_unit_delta"]
        == 1000
    )

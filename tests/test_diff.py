"""A diff finds the function that changed, and nothing else."""

import random
import shutil

import pytest
from harness import PROGRAMS, build, memtrace, report_of, save_capture

from tracer.capture.diff import compare
from tracer.capture.function_names import plain_name
from tracer.capture.heap import HeapCapture, Holder
from tracer.capture.run import Host, Run
from tracer.capture.stacks import Frame, Stack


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
    assert (stack["bytes_delta"], stack["count_delta"]) == (1_000_000, 0)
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


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("void q::Box<std::pair<int, long>>::add<char>(char const*) const", "q::Box::add"),
        ("(anonymous namespace)::parse(int)", "parse"),
        ("Key::operator<(Key const&) const", "Key::operator<"),
        ("main.(*Task).DeepCopy", "main.(*Task).DeepCopy"),
    ],
)
def test_plain_names(function, name):
    assert plain_name(function) == name


def test_the_changes_add_up_to_the_total():
    generator = random.Random(13)

    def random_capture():
        names = generator.sample("abcdefg", 5)
        stacks = (
            Stack(tuple(Frame(n, "m", 0) for n in generator.choices(names, k=3))) for _ in range(20)
        )
        holders = tuple(Holder(1, stack, generator.randint(1, 999), 1) for stack in stacks)
        return HeapCapture(Run(0, 1, Host("", "", ""), ()), holders, ())

    for _ in range(300):
        diff = compare(random_capture(), random_capture())
        assert (
            sum(map(diff.amount, diff.changes))
            == sum(size for _, size in diff.by_caller())
            == diff.total
        )

"""`heap` counts, types and judges the blocks that a process holds already."""

import gzip
import os
import signal
import subprocess
import sys

import pytest
from harness import (
    SLOW_MEMORY,
    Running,
    Target,
    build,
    census_of,
    counts_by_type,
    memtrace,
    output_of,
)
from witnesses import valgrind_lost

JOBS, LOST = 3001, 211
TYPES = {
    "ClassAd": JOBS,
    "Expression": JOBS,
    "std::map node": JOBS,
    "std::string buffer": JOBS,
    "std::list node": 307,
    "std::unordered_map node": 401,
    "std::unordered_map buckets": 1,
    "std::deque buffer": 12,
    "std::vector<Timer> buffer": 1,
    "Timer[]": 1,
    "net::Request": LOST,
    "net::Session": 2 * LOST,
}


def schedd(*flags):
    return build("schedd.cpp", *flags), JOBS, LOST


def heap_of(*command, **options):
    with Target(*command, **options) as target:
        return census_of(target)["heaps"][0]


def named(counts):
    """glibc may have some text of its own."""
    return {
        kind: count for kind, count in counts.items() if isinstance(kind, str) and kind != "text"
    }


@pytest.mark.parametrize(
    "flags",
    [(), ("-s",), ("-static-pie", "-s"), ("-fno-rtti", "-no-pie"), ("-D_GLIBCXX_USE_CXX11_ABI=0",)],
    ids=str,
)
def test_each_type_is_recognised(flags):
    heap = heap_of(*schedd(*flags))
    assert named(counts_by_type(heap)) == TYPES
    assert counts_by_type(heap, "lost_count") == {
        "net::Request": LOST,
        "text": LOST,
        "net::Session": 2 * LOST,
    }


def test_the_opening_and_the_findings():
    with Target(build("schedd.cpp"), 30_011, LOST) as target:
        report = census_of(target)
        assert memtrace("heap", "--check", "-p", target.pid).returncode == 3
    first, _, rest = report["summary"].partition(". ")
    assert "the global job_queue in schedd keeps 5.5 MiB of it: " in first
    assert "30,011 ClassAd with what they point to" in first
    assert "is lost: mostly 211 net::Request with what they point to" in rest
    request, session = report["findings"]
    assert request["type"] == "net::Request"
    assert request["bytes"] == LOST * (504 + 24)
    assert not request["is_cycle"]
    assert session["is_cycle"]


@pytest.mark.parametrize("flags", [(), ("-s",)], ids=str)
def test_what_a_global_retains(flags):
    holders = heap_of(*schedd(*flags))["holders"]
    (queue,) = (each for each in holders if "ClassAd" in counts_by_type(each))
    assert queue["name"].startswith("schedd+0x" if flags else "job_queue")
    assert queue["retained_count"] == 4 * JOBS
    assert queue["retained_bytes"] == JOBS * (56 + 56 + 56 + 24)
    assert queue["path"][0] == "std::map node"


def test_a_list_with_a_head_and_a_tail_is_shared_and_not_split():
    with Target(build("late.c"), "list") as target:
        report = census_of(target)
    holder = report["heaps"][0]["holders"][0]
    assert holder["name"] in ("head", "tail")
    assert holder["retained_count"] == 0
    assert holder["shared_count"] == 200_000
    assert "with other holders, keeps 19.8 MiB of it: 200,000 blocks of 104 B" in report["summary"]


def test_what_a_thread_retains():
    holders = heap_of(build("late.c"), "arenas")["holders"]
    threads = [each for each in holders if counts_by_type(each).get(70_008) == 1]
    assert len({each["name"] for each in threads}) == 2
    assert all(each["name"].startswith("thread ") for each in threads)


@pytest.mark.parametrize(
    "command", [schedd, lambda: (build("lost.c"),), lambda: (build("late.c"), "list")]
)
def test_lost_blocks_equal_valgrinds(command):
    with Target(*command()) as target:
        if command()[0].name == "lost":
            target.proceed("done")
        (heap,) = census_of(target)["heaps"]
    (_, expected), _ = valgrind_lost(*command())
    assert heap["lost_count"] == expected


@pytest.mark.parametrize(
    ("how", "arenas"),
    [(("churns", 1000), 8), (("churns", 400_000), 8), (("churns", 400_000), 1), (("grows",), 1)],
    ids=str,
)
def test_a_heap_that_changes_has_only_its_true_losses(how, arenas):
    environment = os.environ | {"MALLOC_ARENA_MAX": str(arenas)}
    with Target(build("late.c"), *how, env=environment) as target:
        for _ in range(2):
            (heap,) = (report := census_of(target))["heaps"]
            assert counts_by_type(heap, "lost_count") == {1000: 101}, report["summary"]
            assert [each["cause"] for each in report["findings"]] == ["lost"]
            assert heap["scan"]["longest_pause"] < 0.01


@pytest.mark.parametrize("way", ["pipe", "stream", "protected", "io_uring-poll"])
def test_a_hidden_pointer_keeps_its_block(way):
    with Target(build("hidden.c"), way) as target:
        target.proceed("done")
        assert counts_by_type(census_of(target)["heaps"][0], "lost_count") == {312: 7}


@pytest.mark.parametrize("how", ["overflows", "overflows-top", "writes-to-freed"])
def test_a_corrupt_heap_is_a_finding_with_its_address(how):
    with Target(build("late.c"), how) as target:
        address = int(float(target.proceed()))
        report = census_of(target)
        assert memtrace("heap", "--check", "-p", target.pid).returncode == 3
    assert report["findings"][0]["cause"] == "corrupt"
    assert report["findings"][0]["address"] == address
    assert report["summary"].startswith(f"The heap of late ({target.pid}) is corrupt")


@pytest.mark.parametrize("slices", ["always-malloc", ""])
def test_gobjects(slices):
    flags = output_of("pkg-config", "--cflags", "--libs", "gobject-2.0").stdout.split()
    counts = counts_by_type(
        heap_of(build("gobjects.c", "-s", *flags), env=os.environ | {"G_SLICE": slices})
    )
    # From GLib 2.76 there are no slices.
    if "GSlice page of JobTicket" in counts:
        assert not slices
        assert counts["GSlice page of JobWorker"] < 307 / 4
    else:
        assert counts["JobTicket"] == 1009
        assert counts["JobWorker"] == 307


def test_contents_appear_only_when_asked_for(tmp_path):
    with Target(*schedd()) as target:
        census_of(target, "-w", tmp_path / "saved")
        shown = memtrace("heap", "--payloads", "-T", 30, "-p", target.pid).stdout
    assert b"/jobs/submit" not in gzip.decompress((tmp_path / "saved").read_bytes())
    assert "text: '/jobs/submit'" in shown


def test_ctrl_c_ends_the_search_with_the_account():
    with Target(build("late.c"), "list") as target:
        command = (sys.executable, "-c", SLOW_MEMORY, "heap", "-p", target.pid)
        with Running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
            assert reader.process.stderr.readline().startswith("Reading the heap of late")
            reader.process.send_signal(signal.SIGINT)
            report = " ".join(reader.process.stdout.read().split())
            assert reader.process.wait() == 0
    assert "not searched for lost blocks, because the scan was interrupted" in report
    assert "mapped files" in report


def test_a_heap_that_the_host_has_no_room_for_is_refused():
    code = "import tracer.memory.scan.walked as b; b.MAX_CHUNKS = 1000; import tracer.__main__"
    with Target(build("late.c"), "list") as target:
        result = output_of(sys.executable, "-c", code, "heap", "-p", target.pid)
    assert result.returncode == 1
    assert "than this host has spare memory" in " ".join(result.stderr.split())

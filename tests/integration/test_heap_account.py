"""The account of `heap` agrees with the kernel's, with glibc's and with Go's."""

import os
import re
from pathlib import Path

import pytest
from harness import PRELOADS, Target, build, build_go, census_of, memtrace

# An arena's own state and each heap's header count as used for mallinfo2.
SLACK = 3000


def resident(pid, name="Rss"):
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.findall(rf"{name}: +(\d+)", text)[0]) * 1024


def parts(report):
    return {each["kind"]: each["bytes"] for each in report["accounts"][0]["parts"]}


@pytest.mark.parametrize("flags", [(), ("-static-pie", "-s")], ids=str)
@pytest.mark.parametrize("how", ["list", "fragments", "fast-bins", "arenas", "only-mapped"])
def test_used_and_free_equal_mallinfo2s(how, flags):
    with Target(build("late.c", *flags), how) as target:
        report = census_of(target)
        assert sum(parts(report).values()) == report["accounts"][0]["rss"] == resident(target.pid)
        used, free = float(target.proceed()), float(target.line())
    (heap,) = report["heaps"]
    slack = SLACK * (len(heap["arenas"]) - 1) + 16
    assert heap["used_bytes"] + 8 * heap["used_count"] + heap["cached_bytes"] == pytest.approx(
        used, abs=slack
    )
    assert heap["free_bytes"] - heap["cached_bytes"] == pytest.approx(free, abs=slack)
    assert heap["lost_count"] == (0 if how == "only-mapped" else 101)
    assert heap["missing"] == []


@pytest.mark.parametrize("how", ["fragments", "fast-bins", "arenas"])
def test_what_malloc_trim_would_give_back(how):
    with Target(build("late.c"), how) as target:
        report, before = census_of(target), resident(target.pid, "Anonymous")
        assert (
            memtrace(
                "heap",
                "--check",
                "--suppress",
                "/dev/stdin",
                "-p",
                target.pid,
                input="type:1,000 B",
            ).returncode
            == 0
        )
        target.proceed(), target.line(), target.line()
        target.proceed("trimmed")
        given_back = before - resident(target.pid, "Anonymous")
    assert report["heaps"][0]["trimmable_bytes"] == pytest.approx(given_back, rel=0.01)
    assert report["findings"][0]["cause"] == "fragmentation"
    assert "is free, which glibc has not returned" in report["summary"].partition(". ")[0]


def test_arenas_of_huge_pages():
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=2"}
    with Target(build("late.c"), "arenas", env=environment) as target:
        (heap,) = census_of(target)["heaps"]
    assert heap["lost_count"] == 101
    assert heap["missing"] == []


def test_a_block_that_was_never_touched_is_not_what_it_holds():
    with Target(build("late.c"), "untouched") as target:
        report = census_of(target)
    assert report["heaps"][0]["used_bytes"] > 2**30
    assert parts(report)["used"] < 2**20
    assert "GiB of it" not in report["summary"]


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc", "mimalloc", "musl"])
def test_under_another_allocator_blocks_are_not_walked(allocator):
    program = build("big_heap.c", compiler="musl-gcc" if allocator == "musl" else None)
    environment = os.environ | {"LD_PRELOAD": PRELOADS.get(allocator, "")}
    with Target(program, 50_000, 1000, env=environment) as target:
        target.proceed("done")
        report = census_of(target)
        assert memtrace("heap", "--check", "-p", target.pid).returncode == 1
    assert f"The blocks of {allocator} were not walked" in report["summary"]
    assert "No block is" not in report["summary"]
    assert parts(report)["anonymous"] > 50e6
    assert sum(each["bytes"] for each in report["accounts"][0]["mappings"]) > 40e6


@pytest.mark.parametrize("go", ["go", *os.environ.get("MEMTRACE_TEST_GO", "").split()])
def test_gos_parts_equal_its_own_figures(go):
    with Target(build_go(go, ("-ldflags=-s -w",), "./idle")) as target:
        report = census_of(target)
        live, stacks, idle = map(int, target.proceed().split())
    assert parts(report)["go-live"] == pytest.approx(live, rel=0.02)
    assert parts(report)["go-stacks"] == pytest.approx(stacks, rel=0.1)
    assert parts(report)["go-idle"] == pytest.approx(idle, rel=0.1)
    assert "of it is Go's live heap" in report["summary"].partition(". ")[0]


@pytest.mark.parametrize("how", ["sbrk", "no-brk"])
def test_a_main_arena_in_several_pieces(how):
    with Target(build("late.c"), how) as target:
        (heap,) = census_of(target)["heaps"]
    assert heap["holders"][0]["name"] == "pins"
    assert heap["holders"][0]["retained_count"] == 500
    assert heap["lost_count"] == 101
    assert heap["missing"] == []

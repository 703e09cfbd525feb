"""Totals are exact, and equal to valgrind's."""

import json

import pytest
from harness import (
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    held_by,
    memtrace,
    report_of,
    stacks_with,
    trace_heap,
)
from witnesses import valgrind_summary

FAMILY = {
    "by_malloc": (13, 101),
    "by_calloc": (51, 103),
    "by_realloc": (1900, 107),
    "by_realloc_of_null": (23, 109),
    "by_reallocarray": (145, 113),
    "by_posix_memalign": (31, 127),
    "by_aligned_alloc": (256, 131),
    "by_small_memalign": (37, 137),
    "by_valloc": (41, 3),
    "by_large_malloc": (1 << 20, 5),
    "by_empty_malloc": (0, 7),
    "by_pvalloc": (4096, 11),
    "survives_failures": (43, 1),
    "resizes_to_nothing": (0, 0),
}


def totals(report):
    heap = [stack for stack in report["stacks"] if stack["source"] == "heap"]
    return tuple(sum(stack[unit] for stack in heap) for unit in ("bytes", "count"))


@pytest.mark.parametrize("flags", [(), ("-static",), ("-no-pie",)], ids=str)
def test_each_function_is_counted_once(flags):
    report = trace_heap(build("family.c", *flags), "with-pvalloc")
    expected = {name: (size * count, count) for name, (size, count) in FAMILY.items()}
    assert {name: held_by(report, name) for name in FAMILY} == expected
    assert totals(report) == tuple(map(sum, zip(*expected.values(), strict=True)))
    assert all(stack["complete"] for stack in report["stacks"])
    assert_nothing_dropped(report)


@pytest.mark.parametrize(
    "command",
    [
        lambda: [build("family.c")],
        lambda: ["sort", "--parallel=1", "-S1M", "/etc/passwd"],
        lambda: ["sed", "-n", "/ro*t/p", "/etc/passwd"],
    ],
    ids=["family", "sort", "sed"],
)
def test_totals_equal_valgrinds(command):
    report = report_of("leaks", "--", *command())
    assert totals(report) == valgrind_summary(*command())["in use at exit"]


def test_threads_that_free_each_others_blocks():
    with (
        Target(build("threads.c")) as target,
        Tracer("leaks", "--json", "--max-overhead", "off", "-o", 0, "-p", target.pid) as tracer,
    ):
        expected = (float(target.proceed()), float(target.line()))
        report = tracer.report()
    assert held_by(report, "trade") == expected
    assert_nothing_dropped(report)


def test_addresses_that_are_used_again():
    report = trace_heap(build("waves.c"), options=("--max-overhead", "off"))
    assert held_by(report, "wave") == (101 * (24 + 20 + 100), 303)
    assert_nothing_dropped(report)


def test_two_million_blocks_from_a_hundred_thousand_stacks():
    result = memtrace("leaks", "-T", 1, "--", build("many.c"), 100_003, 20)
    assert "45.8 MiB in 2,000,060 blocks" in result.stdout
    assert "100,002 smaller stacks" in result.stdout
    assert "Dropped    nothing" in result.stdout
    assert "cut" not in result.stdout.lower()


def test_size_limits_are_inclusive():
    report = trace_heap(build("family.c"), options=("-z", 31, "-Z", "0.25k"))
    sizes = {stack["bytes"] // stack["count"] for stack in report["stacks"]}
    assert sizes == {31, 37, 41, 43, 51, 145, 256}


def test_young_blocks_are_left_out_and_counted():
    report = trace_heap(build("family.c"), options=("-o", 600_000))
    assert report["stacks"] == []
    assert report["activity"][0]["young_count"] == sum(n for _, n in FAMILY.values()) - 11


def test_an_exited_target_shows_everything_with_names():
    with (
        Target(build("family.c")) as target,
        Tracer("leaks", "--json", "-o", 600_000, "-p", target.pid) as tracer,
    ):
        target.finish()
        assert held_by(json.loads(tracer.wait()), "by_malloc") == (1313, 101)


def test_blocks_are_listed_and_stacks_sorted_by_count():
    report = trace_heap(build("family.c"), options=("-a", "--sort", "count", "--no-scan"))
    counts = [stack["count"] for stack in report["stacks"]]
    assert counts == sorted(counts, reverse=True)
    (stack,) = stacks_with(report, "by_valloc")
    assert [(block["address"] % 4096, block["size"]) for block in stack["blocks"]] == [(0, 41)] * 3


def test_a_wrapper_that_execs_is_followed():
    report = report_of("leaks", "--", "sh", "-c", f"exec env A=1 {build('family.c', '-static')}")
    assert held_by(report, "by_calloc") == (51 * 103, 103)
    assert report["processes"][0]["name"] == "family"
    assert {frame["module"] for stack in report["stacks"] for frame in stack["frames"]} == {
        "family"
    }

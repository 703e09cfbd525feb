"""Every common allocator is found with no flag, and counted exactly."""

import os
import subprocess
from ctypes.util import find_library

import pytest
from harness import (
    PRELOADS,
    PROGRAMS,
    Tracer,
    assert_nothing_dropped,
    build,
    functions,
    held_by,
    library,
    output_of,
    redis,
    stacks_with,
    trace_heap,
)

OPERATORS = {
    "by_new": 8,
    "by_new_array": 5000,
    "by_nothrow": 70,
    "by_aligned": 256,
    "by_unsized": 33,
    "by_malloc": 13,
}
FAMILY = {"by_malloc": (1313, 101), "by_calloc": (5253, 103), "by_realloc": (203300, 107)}
FAMILY |= {
    "by_reallocarray": (16385, 113),
    "by_posix_memalign": (3937, 127),
    "survives_failures": (43, 1),
}
FAMILY |= {"by_large_malloc": (5 << 20, 5), "resizes_to_nothing": (0, 0)}


def under(allocator):
    return os.environ | {"LD_PRELOAD": PRELOADS[allocator]}


def assert_family(report, allocator):
    assert report["activity"][0]["allocator"].startswith(f"{allocator} in ")
    assert {name: held_by(report, name) for name in FAMILY} == FAMILY
    assert report["activity"][0]["scan"]["is_lower_bound"] == (allocator != "glibc")
    assert_nothing_dropped(report)


@pytest.mark.parametrize("allocator", PRELOADS)
def test_the_malloc_family(allocator):
    assert_family(trace_heap(build("family.c"), env=under(allocator)), allocator)


@pytest.mark.parametrize("flags", [(), ("-static",)], ids=str)
def test_musl(flags):
    assert_family(trace_heap(build("family.c", *flags, compiler="musl-gcc")), "musl")


@pytest.mark.parametrize("allocator", PRELOADS)
def test_new_and_delete_and_a_caught_bad_alloc(allocator):
    program = build("operators.cpp")
    # Debian's mimalloc aborts where the others throw, traced or not.
    throws = ["throw"] * (output_of(program, "throw", env=under(allocator)).returncode == 0)
    assert throws or allocator == "mimalloc"
    report = trace_heap(program, *throws, env=under(allocator))
    assert {name: held_by(report, name) for name in OPERATORS} == {
        name: (size * 1009, 1009) for name, size in OPERATORS.items()
    }
    assert held_by(report, "after_a_throw") == ((77, 1) if throws else (0, 0))
    assert all(stack["complete"] for stack in report["stacks"])


def test_the_allocator_that_is_bound_and_not_merely_mapped():
    environment = os.environ | {"LD_PRELOAD": "libc.so.6 libjemalloc.so.2"}
    assert_family(trace_heap(build("family.c"), env=environment), "glibc")


def test_a_static_jemalloc_with_a_prefix_beside_glibc(tmp_path):
    names = ("malloc", "calloc", "realloc", "free", "posix_memalign", "aligned_alloc", "memalign")
    renames = [
        f"--redefine-sym={name}=je_{name}" for name in (*names, "valloc", "mallocx", "sdallocx")
    ]
    archive = tmp_path / "libprefixed.a"
    subprocess.run(
        ["objcopy", *renames, "/usr/lib/x86_64-linux-gnu/libjemalloc_pic.a", archive], check=True
    )
    report = trace_heap(build("own_names.c", "-DJEMALLOC", str(archive), "-lm"))
    assert {stack["allocated_by"]: stack["bytes"] for stack in stacks_with(report, "work")} == {
        "je_malloc": 10100,
        "je_mallocx": 20200,
        "malloc": 30300,
    }


def test_glib_slices():
    flags = output_of("pkg-config", "--cflags", "--libs", "glib-2.0").stdout.split()
    report = trace_heap(build("own_names.c", "-DGLIB", *flags))
    assert held_by(report, "g_list_prepend") == (24 * 101, 101)
    assert held_by(report, "g_slice_alloc0") == (0, 0)
    assert_nothing_dropped(report)


def test_a_programs_own_pool():
    options = ("--alloc-fn", "pool_take:2", "--free-fn", "pool_give:2")
    (stack,) = trace_heap(build("own_names.c"), options=options)["stacks"]
    assert stack["bytes"] == 9696
    assert stack["count"] == 101
    assert functions(stack["frames"])[0] == "work"


def test_mappings_by_range_and_ranked_by_what_is_resident():
    report = trace_heap(build("mappings.c"))
    mapped = [stack for stack in report["stacks"] if stack["source"] == "mmap"]
    pages = {
        s["frames"][0]["function"]: (s["bytes"] // 4096, s["resident_bytes"] // 4096)
        for s in mapped
    }
    stack_name = next(
        s["frames"][0]["function"] for s in stacks_with({"stacks": mapped}, "pthread_create")
    )
    del pages[stack_name]
    assert pages.pop("reserved")[0] == 2**20
    assert pages.pop("moved")[0] == 500
    assert pages == {"holed": (93, 93), "covered": (36, 36), "covering": (11, 0)}
    resident = [stack["resident_bytes"] for stack in mapped]
    assert resident == sorted(resident, reverse=True)
    assert held_by(report, "large_malloc") == (1 << 24, 1)
    assert report["stacks"][0]["source"] == "heap"


@pytest.mark.parametrize("is_shared", [True, False], ids=["in a library", "in the program"])
def test_an_operator_new_that_allocates_by_itself(is_shared):
    own = library("own_new.cpp", "libpool.so") if is_shared else PROGRAMS / "own_new.cpp"
    report = trace_heap(build("operators.cpp", str(own)))
    assert {name: held_by(report, name) for name in OPERATORS} == {
        name: (size * 1009, 1009) for name, size in OPERATORS.items()
    }
    assert report["activity"][0]["unseen"] == []


def test_one_that_only_calls_malloc_gets_no_probe():
    report = trace_heap(build("operators.cpp", "-static"))
    assert {stack["allocated_by"] for stack in stacks_with(report, "by_new")} == {"malloc"}


def test_tbbs_proxy():
    environment = os.environ | {"LD_PRELOAD": find_library("tbbmalloc_proxy")}
    report = trace_heap(build("operators.cpp"), env=environment)
    assert {name: held_by(report, name) for name in OPERATORS} == {
        name: (size * 1009, 1009) for name, size in OPERATORS.items()
    }
    assert_nothing_dropped(report)


@pytest.mark.parametrize("options", [(), ("--fast", "--sample", 1)], ids=str)
@pytest.mark.parametrize("allocator", PRELOADS)
def test_copies_of_strings(allocator, options):
    report = trace_heap(build("strings.c", "-fno-builtin"), options=options, env=under(allocator))
    assert held_by(report, "whole") == (101 * 100_001, 101)
    assert held_by(report, "in_part") == (101 * 41, 101)


def test_redis(tmp_path):
    """Redis 8 calls its own jemalloc by names that it has added, or has it inlined."""
    with (
        redis(tmp_path) as (server, socket),
        Tracer("leaks", "--json", "-o", 0, "--max-overhead", "off", "-p", server.pid) as tracer,
    ):
        commands = "".join(f"SET key{number} {'x' * 5000}\n" for number in range(1000))
        assert output_of("redis-cli", "-s", socket, input=commands).stdout == "OK\n" * 1000
        assert output_of("redis-cli", "-s", socket, "flushall", "sync").stdout == "OK\n"
        assert output_of("redis-cli", "-s", socket, input=commands).stdout == "OK\n" * 1000
        report = tracer.report()
    heap = [stack for stack in report["stacks"] if stack["source"] == "heap"]
    assert 5_000_000 < sum(stack["bytes"] for stack in heap) < 6_500_000
    assert sum(stack["lost_count"] for stack in heap) == 0
    assert report["activity"][0]["unseen"] == []
    assert_nothing_dropped(report)

"""What goes around the probes is noticed, and the opening says so."""

import os

import pytest
from harness import PRELOADS, Target, Tracer, build, held_by, memtrace, trace_heap

OWN = ("--symbols-prefix", "xx_")


def opening_of(way):
    with (
        Target(build("unseen.c"), way) as target,
        Tracer("leaks", "--check", "-o", 0, *OWN, "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        text = tracer.stop(status=int(way != "nothing"))
    return " ".join(text.partition("\n\n")[0].split())


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("allocations", "allocates by a path that memtrace does not see"),
        ("frees", "frees by a path that memtrace does not see"),
        ("memory", "grew by 32."),
    ],
)
def test_the_opening_says_that_the_report_is_incomplete(way, reason):
    opening = opening_of(way)
    assert opening.startswith("This report is incomplete, because ")
    assert reason in opening
    assert "Nothing is lost" not in opening


def test_so_does_an_allocator_that_maps_memory_for_no_call():
    """mi_heap_malloc is not probed."""
    script = """if True:
        import ctypes, os
        own = ctypes.CDLL(None)
        own.mi_heap_new.restype = own.mi_heap_malloc.restype = ctypes.c_void_p
        heap = ctypes.c_void_p(own.mi_heap_new())
        os.write(1, b"ready\\n"), os.read(0, 1)
        ctypes.memset(own.mi_heap_malloc(heap, ctypes.c_size_t(2**31)), 1, 2**22)
        os.write(1, b"done\\n"), os.read(0, 1)
    """
    environment = os.environ | {"LD_PRELOAD": PRELOADS["mimalloc"]}
    report = trace_heap("/usr/bin/python3", "-c", script, env=environment)
    (reason,) = report["activity"][0]["unseen"]
    assert reason.startswith("the allocator of python3")


def test_a_block_that_may_have_been_freed_unseen_is_not_called_lost():
    assert "not called lost, because they may have been freed" in opening_of("frees")


def test_touching_a_large_global_is_no_sign_of_it():
    assert "incomplete" not in opening_of("nothing")
    assert memtrace("leaks", "--check", *OWN, "--", build("unseen.c"), "nothing").returncode == 0


def test_nor_are_threads_that_come_and_go():
    """glibc frees each one's cache again."""
    report = trace_heap(build("unseen.c"), "threads", options=("--max-overhead", "off"))
    assert report["activity"][0]["unseen"] == []


def test_a_call_that_returns_on_another_thread_is_counted():
    report = trace_heap(build("unseen.c"), "returns-elsewhere", options=OWN)
    assert report["dropped"]["allocations"] == 1


def test_one_that_outlives_its_thread_is_recorded():
    report = trace_heap(build("unseen.c"), "returns-after-its-thread", options=OWN)
    assert held_by(report, "in_coroutine") == (64, 1)
    assert report["dropped"]["allocations"] == 0

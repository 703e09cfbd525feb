"""With no root and no BPF, `heap` neither disturbs its owner's process nor accuses it."""

import pytest
from harness import MEMTRACE, NOBODY, Target, build, census_of, counts_by_type, output_of


def heap_of(target):
    return census_of(target, prefix=NOBODY)["heaps"][0]


@pytest.mark.parametrize(
    "command", [lambda: (build("schedd.cpp"), 3001, 211), lambda: (build("late.c"), "arenas")]
)
def test_it_finds_what_root_does(command):
    with Target(*NOBODY, *command()) as target:
        expected, found = census_of(target)["heaps"][0], heap_of(target)
    assert found | {"scan": None} == expected | {"scan": None}


def test_a_pointer_in_the_register_of_an_event_loop():
    with Target(*NOBODY, build("late.c"), "register", 400) as target:
        assert counts_by_type(heap_of(target), "lost_count") == {1000: 101}
        assert target.process.poll() is None


def test_a_long_time_out_is_not_stretched():
    with Target(*NOBODY, build("late.c"), "register", 4000) as target:
        heap = heap_of(target)
        assert target.line() == "done"
    assert heap["lost_count"] is None
    assert heap["unproven_count"] == 102
    assert heap["scan"]["doubts"] == [f"the registers of its thread {target.pid} could not be read"]


def test_a_heap_that_churns():
    with Target(*NOBODY, build("late.c"), "churns", 400_000) as target:
        assert counts_by_type(heap_of(target), "lost_count") == {1000: 101}


@pytest.mark.parametrize("way", ["pipe", "stream", "io_uring-poll"])
def test_a_queue_that_is_not_empty_is_a_doubt(way):
    with Target(*NOBODY, build("hidden.c"), way) as target:
        target.proceed("done")
        heap = heap_of(target)
    assert heap["lost_count"] is None
    assert "at its descriptor" in heap["scan"]["doubts"][0]


def test_a_stack_for_signals_is_not_called_lost():
    with Target(*NOBODY, build("late.c"), "signal-stack") as target:
        heap = heap_of(target)
    assert counts_by_type(heap, "lost_count") == {1000: 101}
    assert heap["unproven_count"] == 1


def test_another_users_process_is_refused():
    with Target(build("late.c"), "list") as target:
        result = output_of(*NOBODY, *MEMTRACE, "heap", "-p", target.pid)
    assert result.returncode == 1
    assert "Run it with sudo" in result.stderr

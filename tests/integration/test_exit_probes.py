"""A call's result is read at its exits, which changes nothing that the target can see."""

import os

import pytest
from harness import (
    PROGRAMS,
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    held_by,
    library,
    trace_heap,
)

WAYS_OUT = (
    *("straight", "by_copy", "by_offset", "from_stack", "stored_late", "with_frame", "computed"),
    *("by_tail_call", "by_memset", "by_switch", "by_hook"),
)


def run_switches(target):
    """Returns how many of its backtraces were cut, and how many blocks it kept."""
    cut, kept = float(target.proceed()), float(target.line())
    assert target.line() == "done"
    return cut, kept


@pytest.mark.parametrize("how", ["alternate-stack", "coroutines", "backtraces"])
def test_a_signal_handler_in_the_middle_of_a_call(how):
    with Target(build("switches.c"), how, 0.3) as target:
        untraced, _ = run_switches(target)
    with (
        Target(build("switches.c"), how) as target,
        Tracer("leaks", "--json", "-o", 0, "--max-overhead", "off", "-p", target.pid) as tracer,
    ):
        cut, kept = run_switches(target)
        report = tracer.report()
        assert target.finish() == 0
    assert cut == untraced == 0
    assert held_by(report, "keep_one_page" if how == "coroutines" else "keep_one_block")[1] == kept
    assert_nothing_dropped(report)


def trace_exits(hook):
    options = [word for name in WAYS_OUT for word in ("--alloc-fn", name)]
    return trace_heap(build("exits.c", PROGRAMS / "exits.S"), hook, options=("-a", *options))


def test_each_way_out_gives_the_block_that_the_caller_gets():
    report = trace_exits("early")
    blocks = {s["allocated_by"]: [b["address"] for b in s["blocks"]] for s in report["stacks"]}
    addresses = [address for name in WAYS_OUT for address in blocks[name]]
    assert addresses == list(range(addresses[0], addresses[0] + 32 * 101 * len(WAYS_OUT), 32))
    assert_nothing_dropped(report)


def test_a_call_that_leaves_for_unknown_code_is_counted_as_dropped():
    report = trace_exits("late")
    assert {stack["allocated_by"] for stack in report["stacks"]} == set(WAYS_OUT) - {"by_hook"}
    # The last call may yet return, as far as the kernel knows.
    assert report["dropped"]["allocations"] == 100


@pytest.mark.parametrize("flags", [(), ("-DBY_POINTER",)], ids=str)
def test_a_wrapper_that_jumps_into_another_file(flags):
    environment = os.environ | {"LD_PRELOAD": str(library("wrapper.c", "libwrapper.so", *flags))}
    report = trace_heap(build("family.c"), env=environment)
    assert held_by(report, "by_malloc") == (1313, 101)
    assert_nothing_dropped(report)

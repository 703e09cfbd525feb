"""Each command knows a thread's stack that has no guard mapping. This needs Linux 6.13."""

from harness import Target, Tracer, build, held_by, report_of, trace_heap


def test_what_lies_below_a_stack_pointer_keeps_nothing():
    report = trace_heap(build("thread_stacks.c"), "lose")
    assert held_by(report, "lose", "lost_") == (12_000, 8)
    assert sum(stack["lost_count"] or 0 for stack in report["stacks"]) == 8
    assert report["activity"][0]["scan"]["doubts"] == []


def test_an_overflow_is_called_that():
    result = report_of(
        "forkcrash", "--", "sh", "-c", 'exec "$0" overflow >&2', build("thread_stacks.c")
    )
    assert [crash["fault_place"] for crash in result["crashes"]] == ["stack guard"]


def test_rss_counts_it_as_stack():
    with (
        Target(build("thread_stacks.c"), "grow") as target,
        Tracer("rss", "--json", "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        (footprint,) = tracer.report()["footprints"]
    growth = {part["kind"]: part["now"] - part["start"] for part in footprint["kinds"]}
    assert growth["stack"] >= 16 << 20
    assert growth["anonymous"] < 1 << 20

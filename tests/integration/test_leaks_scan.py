"""Lost memory equals valgrind's, and what can be reached is never called lost."""

import contextlib
from pathlib import Path

import pytest
from harness import (
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    report_of,
    stacks_with,
    trace_heap,
    wait_until_asleep,
)
from witnesses import valgrind_lost

from tracer.capture.model.run import Host, Run
from tracer.commands.leaks.investigation import HeapInvestigation
from tracer.commands.leaks.options import HeapOptions
from tracer.memory.scan.scanner import Scanner
from tracer.process.proc.process import Process, read_status

LOST = {
    "lost_plain": (10100, 101),
    "lost_list": (624, 13),
    "lost_cycle": (336, 7),
    "lost_in_cache": (10000, 5),
    "lost_in_fast_bin": (34000, 17),
    "lost_in_bin": (6000, 3),
    "lost_in_thread": (1000, 5),
    "lost_before_top": (100008, 1),
}


def lost_in(report):
    heap = [stack for stack in report["stacks"] if stack["source"] == "heap"]
    return tuple(sum(stack[key] for stack in heap) for key in ("lost_bytes", "lost_count"))


@pytest.mark.parametrize(
    ("flags", "options"), [((), ()), ((), ("--pause",)), (("-static",), ())], ids=str
)
def test_each_way_to_lose_and_to_keep(flags, options):
    report = trace_heap(build("lost.c", *flags), "with-epoll", options=options)
    assert {name: held_by(report, name, "lost_") for name in LOST} == LOST
    assert lost_in(report) == tuple(map(sum, zip(*LOST.values(), strict=True)))
    assert report["activity"][0]["scan"]["is_exact"]
    assert not report["activity"][0]["scan"]["is_lower_bound"]
    verdicts = [stack["verdict"] for stack in report["stacks"]]
    lost = verdicts.count("lost")
    assert verdicts == ["lost"] * lost + ["steady"] * (len(verdicts) - lost)
    for function, root in {
        "kept_by_global": "the global registry in lost",
        "kept_by_stack": "the stack of thread",
        "kept_by_epoll": "epoll",
    }.items():
        assert all(stack["held_by"].startswith(root) for stack in stacks_with(report, function))


@pytest.mark.parametrize(
    "command",
    [
        lambda: [build("lost.c")],
        lambda: [build("family.c")],
        lambda: ["sort", "--parallel=1", "-S1M", "/etc/passwd"],
        lambda: ["tsort", "/dev/null"],
        lambda: ["expr", "12", "+", "30"],
        lambda: ["readelf", "-S", "/bin/true"],
        lambda: ["pr", "/etc/passwd"],
    ],
    ids=["lost", "family", "sort", "tsort", "expr", "readelf", "pr"],
)
def test_lost_bytes_equal_valgrinds(command):
    report = report_of("leaks", "--", *command())
    indirect = sum(stack["indirect_bytes"] or 0 for stack in report["stacks"])
    expected, expected_indirect = valgrind_lost(*command())
    assert lost_in(report) == expected
    assert indirect == expected_indirect


def test_check_and_no_scan():
    assert memtrace("leaks", "--check", "--", build("lost.c")).returncode == 3
    assert memtrace("leaks", "--check", "--", "true").returncode == 0
    report = report_of("leaks", "--no-scan", "--", build("lost.c"))
    assert {stack["lost_bytes"] for stack in report["stacks"]} == {None}


@contextlib.contextmanager
def traced_here(*command):
    """Yields the target, the investigation, and a function that scans for lost blocks."""
    with (
        Target(*command) as target,
        contextlib.closing(HeapInvestigation(HeapOptions(older=0))) as tracing,
    ):
        tracing.add(Process(target.pid))
        tracing.start()
        target.proceed("done")

        def scan():
            tracing.scan()
            capture = tracing.capture(Run(0, 1, Host("", "", ""), ()))
            holders = (each for each in capture.holders if each.lost_count)
            return {each.stack.frames[0].function: each.lost_count for each in holders}

        yield target, tracing, scan


@pytest.mark.parametrize(
    ("megabytes", "blocks", "scans"), [(2, 40, 100), (48, 40, 20), (48, 1, 20)]
)
def test_moving_pointers_are_never_lost(megabytes, blocks, scans):
    with traced_here(build("shuffle.c"), megabytes, blocks) as (_, _, scan):
        assert [scan() for _ in range(scans)] == [{"lose": 101}] * scans


def test_a_stack_that_deepens_during_the_scan(monkeypatch):
    """The pointer moves just after the stack pointers were noted, and then lies still."""

    def move_first(*arguments):
        target.proceed("taken")
        return live_memory(*arguments)

    live_memory = Scanner._live_memory

    with traced_here(build("delicate.c"), "deepens") as (target, _, scan):
        monkeypatch.setattr(Scanner, "_live_memory", move_first)
        assert scan() == {}


def test_nothing_is_called_lost_after_a_dropped_event():
    with traced_here(build("lost.c")) as (_, tracing, scan):
        assert scan()
        tracing._kernel.count_dropped(events=1)
        assert scan() == {}


def test_a_large_running_process_is_neither_disturbed_nor_grown():
    with (
        Target(build("big_heap.c"), 100_000, 1000) as target,
        Tracer("leaks", "--json", "--max-overhead", "off", "-o", 0, "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        wait_until_asleep(target.pid)
        before = read_status(Path(f"/proc/{target.pid}"))
        report = tracer.report()
        after = read_status(Path(f"/proc/{target.pid}"))
        assert int(after["RssAnon"].split()[0]) <= int(before["RssAnon"].split()[0])
        assert after["VmPTE"] == before["VmPTE"]
        assert after["TracerPid"] == "0"
        assert target.finish() == 0
    assert lost_in(report) == held_by(report, "lose") == (20200, 101)
    assert stacks_with(report, "build")[0]["held_by"] == "the global list in big_heap"


def test_what_is_allocated_during_the_scan_is_not_reported():
    with Target(build("grower.c"), 30, "kill") as target:
        print(file=target.process.stdin, flush=True)
        report = report_of("leaks", "-a", "-o", 0, "-d", 1, "-p", target.pid)
    (stack,) = stacks_with(report, "handle")
    assert min(block["age"] for block in stack["blocks"]) > -0.05
    assert report["activity"][0]["peak"]["bytes"] <= stack["bytes"] * 1.2

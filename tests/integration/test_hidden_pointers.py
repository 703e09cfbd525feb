"""A block that the program can still get at is never called lost, wherever its pointer is."""

import random

import pytest
from harness import (
    PRIVATE_NETWORK,
    Target,
    Tracer,
    build,
    held_by,
    memtrace,
    stacks_with,
    trace_heap,
    wait_until_asleep,
)

WAYS = {
    **dict.fromkeys(["tag", "shifted", "packed", "end"], "the global globals"),
    **dict.fromkeys(["across-pages", "protected"], "memory from before the trace"),
    **dict.fromkeys(["executable", "paged-out", "shared"], "a mapping of"),
    **dict.fromkeys(
        ["stream", "datagrams", "tcp", "udp", "tcp-waiting", "unix-waiting"], "a socket"
    ),
    **{f"io_uring-{each}": "io_uring" for each in ("poll", "read", "timeout", "result", "buffers")},
    "pipe": "a pipe",
    "eventfd": "an eventfd",
    "signal": "a queued signal",
    "aio": "an AIO request",
    "memfd": "a memfd",
    "signal-stack": "a thread's signal stack",
}
IS_READ_BACK = ("pipe", "stream", "datagrams", "tcp", "udp")


@pytest.mark.parametrize("way", WAYS)
def test_each_place_for_a_pointer(way, tmp_path):
    command = (build("hidden.c"), way, *["read back"] * (way in IS_READ_BACK))
    report = trace_heap(*PRIVATE_NETWORK, *command, cwd=tmp_path)
    assert held_by(report, "kept") == (41 * 500, 41)
    assert held_by(report, "kept", "lost_") == (0, 0)
    assert held_by(report, "lose", "lost_") == (2100, 7)
    assert stacks_with(report, "kept")[0]["held_by"].startswith(WAYS[way])


def test_an_unaligned_pointer_to_a_heap_at_a_low_address():
    report = trace_heap(build("hidden.c", "-no-pie"), "packed")
    assert held_by(report, "kept", "lost_") == (0, 0)
    assert held_by(report, "lose", "lost_") == (2100, 7)


@pytest.mark.parametrize(
    ("way", "root"),
    [
        ("system-v", "System V message queue"),
        ("message-queue", "message queue at its descriptor"),
        ("in-flight", "descriptors on their way through"),
        ("own-descriptors", "descriptors of its thread"),
    ],
)
def test_nothing_is_called_lost_if_a_root_cannot_be_read(way, root):
    result = memtrace("leaks", "--check", "--", "unshare", "--ipc", build("hidden.c"), way)
    opening = " ".join(result.stdout.partition("\n\n")[0].split())
    assert "No pointer was found to 22." in opening
    assert "They are not called lost, because the " in opening
    assert root in opening
    assert "LOST" not in result.stdout
    assert result.returncode == 1


def test_a_page_that_cannot_be_read_is_not_taken_for_zeros():
    """The kernel lends secret memory to nobody."""
    report = trace_heap(build("hidden.c"), "secret")
    (stack,) = stacks_with(report, "kept")
    assert stack["lost_count"] is None
    assert stack["unproven_count"] == 41
    assert report["activity"][0]["scan"]["doubts"][0].startswith("4.0 KiB of its memory, from 0x")


MODES = {
    "exact": (),
    "paused": ("--pause",),
    "sampled": ("--sample", "2k"),
    "fast": ("--fast", "--sample", "2k"),
    "by size": ("-z", 300, "-Z", 800),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("ballast", "moving"), [(0, 0), (0, 1), (40, 1)])
def test_random_graphs(mode, ballast, moving):
    for seed in random.Random(f"{mode}{ballast}{moving}").sample(range(10**6), 2):
        with (
            Target(build("graphs.c"), seed, ballast, moving) as target,
            Tracer(
                *("leaks", "--json", "-o", 0, "--max-overhead", "off", "-p", target.pid),
                *MODES[mode],
            ) as tracer,
        ):
            target.proceed("done")
            wait_until_asleep(target.pid)
            report = tracer.report()
        assert report["activity"][0]["scan"], (seed, report["activity"][0]["not_scanned"])
        accused = [each["frames"][0]["function"] for each in report["stacks"] if each["lost_count"]]
        assert set(accused) == {"lost"}, seed
        if not moving:
            assert held_by(report, "lost", "lost_") == held_by(report, "lost"), seed

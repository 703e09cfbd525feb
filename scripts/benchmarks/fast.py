"""what sampling costs the target, and how close it comes"""

import contextlib

from harness import Target, Tracer, build, held_by, library, trace_heap

from benchmarks.heap import memtrace, pair_time
from benchmarks.measure import heading, heaptrack_environment, redis_rates, row
from tracer.commands.leaks.investigation import HeapInvestigation
from tracer.commands.leaks.options import HeapOptions
from tracer.process.proc.process import Process


def fast(pid):
    return memtrace(pid, "--fast")


def run():
    heading(
        "ns a pair", "untraced", "--fast", "--sample 256k", "heaptrack", "heaptrack / --fast, added"
    )
    for threads in (1, 2):
        many, few = ((build("pairs.c"), 16, threads, pairs) for pairs in (30_000_001, 300_007))
        base, ours = pair_time(many), pair_time(many, fast)
        in_kernel = pair_time(few, lambda pid: memtrace(pid, "--sample", "256k"))
        with heaptrack_environment() as environment:
            theirs = pair_time(few, env=environment)
        row(
            f"{threads} thread{'s' * (threads > 1)}",
            base,
            ours,
            in_kernel,
            theirs,
            (theirs - base) / (ours - base),
        )

    print()
    heading("pipelined Redis", "untraced, requests/s", "--fast", "kept")
    plain, traced = redis_rates(lambda pid: Tracer("leaks", "--fast", "--no-scan", "-p", pid))
    row("median of 15, interleaved", plain, traced, f"{traced / plain:.1%}")

    print()
    report = trace_heap(
        build("sampled.cpp"), library("plugin.c", "libplugin.so"), options=("--fast",)
    )
    errors = [
        held_by(report, name)[0] / 102.4e6 - 1
        for name in ("small_and_large_in_turn", "by_new", "by_realloc", "loses", "plugin_work")
    ]
    with (
        Target(build("family.c")) as target,
        contextlib.closing(HeapInvestigation(HeapOptions(sample=2**18, fast=True))) as tracing,
    ):
        tracing.add(Process(target.pid))
        pause = tracing._supervisor.pause_seconds
    heading("errors of five 100 MB stacks", "the one pause, ms")
    row(", ".join(f"{each:+.1%}" for each in errors), pause * 1000)

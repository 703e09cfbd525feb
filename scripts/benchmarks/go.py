"""seconds to read and name a Go heap, from the command to its exit"""

from harness import Target, build_go, memtrace, report_of

from benchmarks.measure import heading, row, timed


def run():
    heading("stacks", "seconds")
    for stacks in (1000, 10_000, 30_000):
        with Target(build_go(flags=("-ldflags=-s -w",)), "/tmp", stacks) as target:
            assert len(report_of("leaks", "-d", 0.01, "-p", target.pid)["stacks"]) >= stacks
            row(
                f"{stacks:,}",
                timed(lambda pid=target.pid: memtrace("leaks", "-d", 0.01, "-p", pid)),
            )

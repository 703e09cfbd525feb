"""seconds from Ctrl-C to the end of the report"""

import time

from harness import Target, Tracer, build

from benchmarks.measure import heading, row


def run():
    heading("stacks", "blocks", "text", "JSON", "dropped")
    for stacks in (10_000, 100_000):
        (text_seconds, text), (json_seconds, _) = (
            report(stacks, *each) for each in ((), ("--json",))
        )
        dropped = next(line.split(None, 1)[1] for line in text.splitlines() if "Dropped" in line)
        row(f"{stacks:,}", f"{stacks * 20:,}", text_seconds, json_seconds, dropped)


def report(stacks, *options):
    with (
        Target(build("many.c"), stacks, 20) as target,
        Tracer("leaks", "--max-overhead", "off", "-o", 0, "-p", target.pid, *options) as tracer,
    ):
        target.proceed("done")
        start = time.perf_counter()
        tracer.process.terminate()
        tracer.process.wait()
        return time.perf_counter() - start, "" if options else tracer.so_far()

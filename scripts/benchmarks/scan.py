"""the scan for lost memory, while a thread of the target runs"""

from harness import Target, Tracer, build, held_by

from benchmarks.measure import heading, row


def run():
    heading(
        "heap",
        "blocks",
        "seconds",
        "MB/s",
        "longest pause, ms",
        "the target's longest gap, ms",
        "lost of 101",
    )
    for blocks, size in ((10_000, 400), (1_000_000, 400), (100_000, 20_000), (10_000_000, 400)):
        with (
            Target(build("big_heap.c"), blocks, size) as target,
            Tracer("leaks", "--json", "--max-overhead", "off", "-o", 0, "-p", target.pid) as tracer,
        ):
            target.proceed("done")
            report = tracer.report()
            gap = float(target.proceed())
        scan = report["activity"][0]["scan"]
        megabytes, pause = scan["bytes"] / 1e6, scan["longest_pause"] * 1000
        lost = held_by(report, "lose", "lost_")[1]
        row(
            f"{megabytes:,.0f} MB",
            f"{blocks:,}",
            scan["seconds"],
            megabytes / scan["seconds"],
            pause,
            gap,
            lost,
        )

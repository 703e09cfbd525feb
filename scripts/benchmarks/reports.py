"""seconds to show and compare captures whose stacks are 44 frames deep"""

from browser import run_in_page
from harness import BUILDS, build, memtrace, save_capture

from benchmarks.measure import heading, row, timed

FORMATS = ("text", "top", "folded", "pprof", "html", "json")


def run():
    heading("stacks", *FORMATS, "diff", "the page opens")
    for stacks in (10_000, 100_000):
        old, new = (
            save_capture(BUILDS / f"{stacks}-{each}", build("many.c"), stacks, each)
            for each in (1, 2)
        )
        page = BUILDS / "page.html"
        seconds = [
            command_time(
                "report", old, "--format", form, "-o", page if form == "html" else "/dev/null"
            )
            for form in FORMATS
        ]
        opening = run_in_page(
            page, "await new Promise(requestAnimationFrame); return performance.now();"
        )
        row(f"{stacks:,}", *seconds, command_time("diff", old, new), opening / 1000)
    print()
    heading("--help")
    row(min(command_time("--help") for _ in range(5)))


def command_time(*arguments):
    return timed(lambda: memtrace(*arguments, check=True))

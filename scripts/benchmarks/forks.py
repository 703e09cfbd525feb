"""memory of forkcrash over a million forks, one in 9,901 of which crashes"""

import select

from harness import Target, Tracer, build

from benchmarks.measure import heading, megabytes_used, row


def run():
    with (
        Target(build("forks.c"), "segv", 1_000_001, 9901) as target,
        Tracer("forkcrash", "--json", "-p", target.pid) as tracer,
    ):
        print(file=target.process.stdin, flush=True)
        used = []
        while not select.select([target.process.stdout], [], [], 5)[0]:
            used.append(megabytes_used(tracer.pid))
        report = tracer.report()
    heading("MB after 5 s", "MB at the end", "crashes of 101", "dropped")
    row(used[0], used[-1], report["crashes"][0]["count"], sum(report["dropped"].values()))

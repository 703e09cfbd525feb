"""--fast attached 500 times to each target, and killed at random moments"""

import subprocess
import tempfile
from pathlib import Path

from harness import Running, Target, build, library, output_of, redis
from stress import attach_and_kill

from benchmarks.measure import heading, row

TIMES = 500


def run():
    heading("target", "result")
    with Target(build("busy.cpp"), library("plugin.c", "libplugin.so")) as target:
        attach_and_kill(target.pid, TIMES, 1, lambda: target.proceed("alive"))
        row("threads, forks, signals and exceptions", f"exit status {target.finish()}")

    with tempfile.TemporaryDirectory() as folder, redis(Path(folder)) as (server, socket):
        counts = iter(range(1, TIMES + 1))

        def check():
            assert (
                output_of("redis-cli", "-s", socket, "incr", "checks").stdout == f"{next(counts)}\n"
            )

        load = ["redis-benchmark", "-s", socket, "-l", "-t", "set", "-r", 10_000, "-c", 2, "-P", 4]
        with Running(load, stdout=subprocess.DEVNULL) as client:
            attach_and_kill(server.pid, TIMES, 2, check)
            row(
                "Redis under load",
                "every answer right" if client.process.poll() is None else "the client failed",
            )

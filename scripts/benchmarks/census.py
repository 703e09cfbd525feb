"""`heap` on a process that waits, beside gcore"""

import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from harness import MEMTRACE, Running, Target, build, output_of, words

from benchmarks.measure import heading, row, timed

ROUNDS = 3
TEMPLATES = """
#include <bits/stdc++.h>
template <int N> struct Level {
    std::map<int, std::vector<Level<N - 1>>> below;
    std::function<void(Level<N - 1>)> visit;
    void run() { for (auto &pair : below) for (auto &each : pair.second) each.run(), visit(each); }
};
template <> struct Level<0> { void run() {} };
int main() { Level<200>().run(); }
"""


def run():
    heading("target", "RSS, MB", "blocks", "heap, s", "its own MB", "gcore, s", "heap / gcore")
    for jobs in (100_000, 225_000, 2_250_000):
        with Target(build("schedd.cpp"), jobs, 1009, 320) as target:
            measure("C++ objects in a map", target.pid)
    compiler = (
        "clang-14",
        "-xc++",
        "-ftemplate-depth=9000",
        "-O2",
        "-g",
        "-c",
        "-o",
        os.devnull,
        "-",
    )
    with Running(compiler, stdin=subprocess.PIPE) as clang:
        with clang.process.stdin as source:
            source.write(TEMPLATES)
        time.sleep(10)
        clang.process.send_signal(signal.SIGSTOP)
        measure("clang, stopped after 10 s", clang.pid)


def measure(label, pid):
    """The best of a few rounds, in which the two take turns."""
    ours, theirs, megabytes = [], [], 0
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for _ in range(ROUNDS):
            command = words(*MEMTRACE, "heap", "--json", "-p", pid)
            with Path(folder, "report").open("w") as output:
                start = time.perf_counter()
                child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
                megabytes = os.wait4(child.pid, 0)[2].ru_maxrss * 1024 / 1e6
                ours.append(time.perf_counter() - start)
            theirs.append(timed(lambda: output_of("gcore", "-o", f"{folder}/core", pid)))
            Path(folder, f"core.{pid}").unlink()
        report = json.loads(Path(folder, "report").read_text())
    size, count = report["accounts"][0]["rss"] / 1e6, report["heaps"][0]["used_count"]
    row(label, size, f"{count:,}", min(ours), megabytes, min(theirs), min(ours) / min(theirs))

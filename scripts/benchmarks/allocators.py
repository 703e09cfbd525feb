"""ns added to a pair under each allocator, 16 frames deep"""

import os

from harness import PRELOADS, build

from benchmarks.heap import memtrace, pair_time
from benchmarks.measure import heading, memleak, row

LIBRARIES = {name: library for name, library in PRELOADS.items() if library}


def run():
    heading("allocator", "memtrace", "memleak on glibc", "memleak / memtrace")
    arguments = (16, 1, 100_003)
    plain = (build("pairs.c"), *arguments)
    theirs = pair_time(plain, memleak) - pair_time(plain)
    operators = (build("pairs.c", "-DOPERATORS", "-lstdc++"), *arguments)
    cases = {"glibc": (plain, ""), "static glibc": ((build("pairs.c", "-static"), *arguments), "")}
    cases["musl"] = ((build("pairs.c", compiler="musl-gcc"), *arguments), "")
    for name, library in LIBRARIES.items():
        cases |= {name: (plain, library), f"{name}, new and delete": (operators, library)}
    for label, (command, library) in cases.items():
        environment = os.environ | {"LD_PRELOAD": library}
        ours = pair_time(command, memtrace, env=environment) - pair_time(command, env=environment)
        row(label, ours, theirs, theirs / ours)

"""memtrace's own memory over 20 minutes, with every command running at once"""

import contextlib
import time

from harness import BUILDS, Running, Tracer, example

from benchmarks.measure import heading, megabytes_used, row

MINUTES = 20
FORKS = "while :; do cat /etc/passwd >/dev/null; sleep 0.02; done"
CHURN = (
    "import json, time\nwhile True: json.loads(json.dumps(list(map(str, range(20))))); "
    "time.sleep(0.005)"
)


def run():
    python = ["env", "PYTHONMALLOC=malloc", "/usr/bin/python3", "-c", CHURN]
    busy = ["sh", "-c", "while :; do timeout 1 dd if=/dev/zero of=/dev/null; sleep 20; done"]
    cases = {
        "leaks": python,
        "leaks --fast": python,
        "forkcrash": [example("crashing_daemon.c")],
        "spin": busy,
        "syscalls -f -k": ["sh", "-c", FORKS],
        "rss": python,
        "rss --stacks": python,
    }
    with contextlib.ExitStack() as stack:
        tracers = {}
        for label, command in cases.items():
            target = stack.enter_context(Running(command))
            time.sleep(0.5)
            saving = () if "syscalls" in label else ("-w", BUILDS / label)
            tracers[label] = stack.enter_context(Tracer(*label.split(), *saving, "-p", target.pid))
        used = {label: [] for label in cases}
        for _ in range(MINUTES):
            time.sleep(60)
            for label, tracer in tracers.items():
                used[label].append(megabytes_used(tracer.pid))
    heading("MB, with maps", "after 2 min", "after 10 min", "after 20 min")
    for label, sizes in used.items():
        row(label, sizes[1], sizes[MINUTES // 2 - 1], sizes[-1])

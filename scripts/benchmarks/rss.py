"""what rss costs"""

import contextlib
import shutil
import time

from harness import BUILDS, Target, Tracer, build

from benchmarks.measure import heading, redis_rates, row
from tracer.process.proc.process import cpu_seconds


def run():
    program = shutil.copy(build("family.c"), BUILDS / "bench-idler")
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(Target(program))
        tracer = stack.enter_context(Tracer("rss", "-n", program.name))
        time.sleep(4)
        before = cpu_seconds(tracer.pid)
        time.sleep(20)
        share = (cpu_seconds(tracer.pid) - before) / 20
    plain, traced = redis_rates(lambda pid: Tracer("rss", "--stacks", "-p", pid))
    heading("rss of 200 processes, CPU", "Redis untraced, requests/s", "under rss --stacks", "kept")
    row(f"{share:.2%}", plain, traced, f"{traced / plain:.1%}")

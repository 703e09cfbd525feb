"""Attaches --fast again and again, and kills memtrace at random moments."""

import random
import signal
import subprocess
import time
from pathlib import Path

from harness import MEMTRACE, Running


def gates(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memtrace-gate")


def attach_and_kill(pid, times, seed, check):
    """`check` runs after each, and must show that the target still works."""
    generator, longest = random.Random(seed), None
    command = [*MEMTRACE, "leaks", "--fast", "--sample", "16k", "--no-scan", "-d", 0.1, "-p", pid]
    for _ in range(times):
        start = time.monotonic()
        with Running(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as tracer:
            if longest and generator.random() < 0.8:
                time.sleep(generator.uniform(0.3, 1) * longest)
                tracer.process.kill()
            assert tracer.process.wait() in (0, -signal.SIGKILL), tracer.process.stderr.read()
            longest = longest or time.monotonic() - start
        check()
    assert gates(pid) == 1

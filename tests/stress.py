"""Attaches again and again, at the worst moments."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import MEMTRACE, Running, build, output_of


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


# The target starts only when memtrace has loaded its programs, so that it is as young as can be.
AT_BIRTH = """
import os, sys, time
from tracer.cli.main import main
from tracer.session.targets import Targets
go, delay, hand_to = int(sys.argv.pop(1)), float(sys.argv.pop(1)), Targets.hand_to
def at_birth(*arguments):
    os.write(go, b"\\n")
    time.sleep(delay)
    hand_to(*arguments)
Targets.hand_to = at_birth
main()
"""
TRACES = (
    ("leaks",),
    ("leaks", "--fast"),
    ("leaks", "-f"),
    ("leaks",),
    ("rss", "--stacks"),
    ("forkcrash",),
)


def attach_to_young_and_execing(times, seed):
    """Returns the errors."""
    generator, errors = random.Random(seed), []
    programs = (
        ("sleep", 60),
        ("/usr/bin/python3", "-c", "import ssl, time; time.sleep(60)"),
        ("env", "env", "gdb", "-q", "-nx"),
        (build("reexecs.c"), 3000),
        (build("reexecs.c"), 30_000),
    )
    for attempt in range(times):
        script, program = 'read line; exec "$@"', generator.choice(programs)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with Running(["sh", "-c", script, "-", *program], **pipes) as target:
            go, trace = target.process.stdin.fileno(), TRACES[attempt % len(TRACES)]
            command = (sys.executable, "-c", AT_BIRTH, go, generator.uniform(0, 0.003), *trace)
            result = output_of(*command, "-d", 0.05, "-p", target.pid, pass_fds=[go])
            if result.returncode or target.process.poll() is not None:
                errors.append((trace, program, target.process.poll(), result.stderr))
    return errors

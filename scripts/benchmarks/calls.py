"""what recording system calls costs"""

import contextlib
import statistics
import time
from pathlib import Path

from harness import Running, Target, Tracer, build, wait_until

from benchmarks.measure import heading, row, self_timed, untraced
from tracer.process.proc.process import cpu_seconds, read_status


@contextlib.contextmanager
def strace(pid):
    with Running(["strace", "-qq", "-f", "-o", "/dev/null", "-p", pid]):
        wait_until(lambda: read_status(Path(f"/proc/{pid}"))["TracerPid"] != "0")
        yield


def memtrace(*arguments):
    return lambda pid: Tracer(*arguments, "-p", pid)


def call_time(attach, count=30_011):
    with Target(build("calls.c"), "time", count) as target, attach(target.pid):
        return self_timed(target)


@contextlib.contextmanager
def tracing_another(_pid):
    with Target(build("family.c")) as other, Tracer("forkcrash", "-p", other.pid):
        yield


def fork_time(attach):
    with Target(build("forks.c"), "timed", 5003) as target, attach(target.pid):
        return float(target.proceed())


def run():
    base, theirs = call_time(untraced), call_time(strace)
    heading("getppid under", "ns a call", "strace / this, added")
    row("nothing", base, "")
    row("strace -f", theirs, 1.0)
    for arguments in (
        ["forkcrash"],
        ["spin"],
        ["syscalls"],
        ["syscalls", "-c"],
        ["syscalls", "-k"],
    ):
        ours = call_time(memtrace(*arguments))
        row(" ".join(arguments), ours, (theirs - base) / (ours - base))
    row("forkcrash of another process", call_time(tracing_another), "")

    print()
    pairs = [(fork_time(untraced), fork_time(memtrace("forkcrash"))) for _ in range(7)]
    plain, traced = (statistics.median(each) for each in zip(*pairs, strict=True))
    heading("us a fork and exit", "untraced", "forkcrash", "slower by")
    row("median of 7, interleaved", plain, traced, f"{traced / plain - 1:.0%}")

    print()
    heading("spin, over 10 s", "calls a second", "memtrace's CPU", "dropped")
    with (
        Target(build("spins.c"), "masks") as one,
        Target(build("spins.c"), "masks") as other,
        Tracer("spin", "--json", "-p", one.pid, "-p", other.pid) as tracer,
    ):
        one.proceed()
        other.proceed()
        before = cpu_seconds(tracer.pid)
        time.sleep(10)
        share = (cpu_seconds(tracer.pid) - before) / 10
        report = tracer.report()
    rate = float(sum(spin["per_second"] for spin in report["spins"]))
    row("two loops on sigprocmask", rate, f"{share:.1%}", sum(report["dropped"].values()))

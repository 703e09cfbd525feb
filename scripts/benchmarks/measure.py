"""Timing and printing, and the peers that memtrace is compared with."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import ROOT, Running, output_of, redis

from tracer.process.proc.process import read_status

ROUNDS = 5


def row(*cells):
    texts = (
        f"{cell:,.{0 if cell >= 100 else 2}f}" if isinstance(cell, float) else cell
        for cell in cells
    )
    print(f"| {' | '.join(map(str, texts))} |", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def untraced(_pid):
    return contextlib.nullcontext()


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def self_timed(target):
    """The best of the times that a program reports for its own rounds: noise only adds."""
    times = []
    for _ in range(ROUNDS):
        times.append(float(target.proceed()))
        assert target.line() == "ready"
    return min(times)


def megabytes_used(pid):
    """Resident memory, and that of the BPF maps which the process holds."""
    resident = int(read_status(Path(f"/proc/{pid}"))["VmRSS"].split()[0]) * 1024
    maps = {}
    for descriptor in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if found := re.search(r"memlock:\s*(\d+)\s+map_id:(.*)", descriptor.read_text()):
                maps[found[2]] = int(found[1])
    return (resident + sum(maps.values())) / 1e6


@contextlib.contextmanager
def memleak(pid, *options):
    """Debian's memleak, with memtrace's stand-ins for kernel headers and a tracefs of its own."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "bpf/include", f"{folder}/include")
        Path(f"{folder}/include/linux/log2.h").write_text(
            "#define roundup_pow_of_two(n) (1ULL << (64 - __builtin_clzll((n) - 1)))\n"
        )
        script = (
            "mount -t tmpfs none /sys/kernel/debug; mkdir /sys/kernel/debug/tracing; "
            'mount -t tracefs none /sys/kernel/debug/tracing; exec "$@"'
        )
        tool = ["/usr/bin/python3", "-u", "/usr/sbin/memleak-bpfcc", "-p", pid, *options, 3600]
        with Running(
            ["unshare", "--mount", "sh", "-c", script, "-", *tool],
            env=os.environ | {"BCC_KERNEL_SOURCE": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as running:
            assert running.process.stdout.readline().startswith("Attaching"), "memleak failed"
            # It says so before it attaches, and is done when it goes to sleep.
            while "nanosleep" not in Path(f"/proc/{running.pid}/wchan").read_text():
                assert running.process.poll() is None, "memleak failed"
                time.sleep(0.05)
            yield


@contextlib.contextmanager
def heaptrack_environment():
    """heaptrack preloaded, writing to a file. That leaves out its interpreter, to its advantage."""
    with tempfile.TemporaryDirectory() as folder:
        preload = next(Path("/usr/lib").glob("**/heaptrack/libheaptrack_preload.so"))
        yield os.environ | {"LD_PRELOAD": str(preload), "DUMP_HEAPTRACK_OUTPUT": f"{folder}/raw"}


def redis_rates(attach):
    """Requests a second, untraced and traced. The runs take turns, since the machine is noisy."""
    with tempfile.TemporaryDirectory() as folder, redis(Path(folder)) as (server, socket):

        def rate(tracing):
            load = ("-t", "set", "-r", 10_000, "-n", 10**6, "-P", 64, "-c", 8)
            with tracing(server.pid):
                time.sleep(0.3)
                table = output_of("redis-benchmark", "-s", socket, "--csv", *load).stdout
            return float(table.splitlines()[1].split(",")[1].strip('"'))

        def until_interrupted(pid):
            stack = contextlib.ExitStack()
            stack.callback(stack.enter_context(attach(pid)).stop)
            return stack

        rates = [(rate(untraced), rate(until_interrupted)) for _ in range(15)]
    return [statistics.median(each) for each in zip(*rates, strict=True)]

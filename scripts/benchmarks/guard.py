"""how soon loaded Redis has its speed back from default tracing"""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from harness import Running, Tracer, libc_code, redis

from benchmarks.measure import heading, row
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process

LONGEST_SECONDS = 6


def allocator_code(pid):
    process = Process(pid)
    (code,) = (m for m in read_mappings(process) if m.is_code_file and "jemalloc" in m.name)
    return process.read(code.start, code.size) + libc_code(pid)


def commands_so_far(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(b"info stats\r\n")
        return int(client.recv(2**16).partition(b"total_commands_processed:")[2].split()[0])


def measure(pipeline, rivals):
    with contextlib.ExitStack() as stack:
        server, path = stack.enter_context(
            redis(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        )
        for _ in range(rivals):
            stack.enter_context(Running(["sh", "-c", "while :; do :; done"]))
        load = ("-l", "-t", "set", "-r", 10_000, "-n", 10**9, "-P", pipeline, "-c", 8)
        stack.enter_context(
            Running(["redis-benchmark", "-s", path, *load], stdout=subprocess.DEVNULL)
        )
        time.sleep(0.5)
        original, before = allocator_code(server.pid), commands_so_far(path)
        time.sleep(1)
        untraced = commands_so_far(path) - before
        tracer = stack.enter_context(
            Tracer("leaks", "--json", "-d", LONGEST_SECONDS, "-p", server.pid)
        )
        start, before = time.monotonic(), commands_so_far(path)
        while allocator_code(server.pid) != original:
            time.sleep(0.02)
        seconds = time.monotonic() - start
        kept = (commands_so_far(path) - before) / seconds / untraced
        report = json.loads(tracer.wait())
    is_cut = any("stopped early" in note for note in report["notes"])
    return f"{kept:.0%}", seconds if is_cut else "not cut short"


def run():
    heading("requests at a time", "busy rivals", "rate while traced", "seconds until the probes go")
    for pipeline, rivals in ((64, 0), (64, 4), (64, 16), (1, 0), (1, 4)):
        row(pipeline, rivals, *measure(pipeline, rivals))

"""seconds from the command to `Tracing`"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Running, Target, Tracer, build

from benchmarks.measure import heading, megabytes_used, row

PACEMAKER = Path("/usr/lib/pacemaker/pacemaker-execd")


def run():
    heading("target", "cold cache", "warm cache", "idle MB, with maps")
    with Target(build("family.c")) as target:
        measure("a small C program", target.pid)
    llvm = max(Path("/usr/lib/x86_64-linux-gnu").glob("libLLVM*.so.1"))
    code = f"import ctypes; ctypes.CDLL('{llvm}'); print('ready', flush=True); input()"
    with Target(sys.executable, "-c", code) as target:
        measure(f"Python with {llvm.name}", target.pid)
    if not PACEMAKER.exists():
        row("pacemaker-execd", "not installed", "", "")
        return
    private = "for d in /run /dev/shm /var/log /var/lib/pacemaker; do mount -t tmpfs none $d; done"
    command = ["unshare", "--mount", "--net", "sh", "-c", f"{private}; exec {PACEMAKER}"]
    with Running(command, stderr=subprocess.DEVNULL) as daemon:
        time.sleep(1)
        measure("pacemaker-execd", daemon.pid)


def measure(label, pid):
    with tempfile.TemporaryDirectory() as cache:
        seconds = []
        for _ in ("cold", "warm"):
            start = time.perf_counter()
            with Tracer("leaks", "-p", pid, env=os.environ | {"MEMTRACE_CACHE": cache}) as tracer:
                seconds.append(time.perf_counter() - start)
                time.sleep(1)
                used = megabytes_used(tracer.pid)
    row(label, *seconds, used)

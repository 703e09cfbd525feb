"""Finds the threads that burn CPU, cheaply enough to ask several times a second."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from tracer.process.proc.process import Process, Stat, all_pids, cpu_seconds
from tracer.process.proc.threads import Activity

# On a crowded host a spinning thread gets only this much of a CPU, but it never sleeps.
_LEAST_SHARE = 0.05
_SHARE_WITH_SLEEPS = 0.6
_SURVEY_SECONDS = 0.3
# Reading a process's threads may take this share of memtrace's time.
_THREAD_SCAN_SHARE = 0.02


def is_busy(before: Activity, after: Activity, seconds: float) -> bool:
    share = (after.cpu_seconds - before.cpu_seconds) / seconds
    return share >= (_LEAST_SHARE if after.sleeps == before.sleeps else _SHARE_WITH_SLEEPS)


class BusyThreads:
    """Compares each process's CPU time with what it was at the last look."""

    def __init__(self) -> None:
        self._time = time.monotonic()
        self._used: dict[int, float] = {}
        self._next_scan: dict[int, float] = {}

    def busy_pids(self, pids: Iterable[int]) -> list[int]:
        """Returns the processes that have used much CPU since the last call."""
        now, used = time.monotonic(), {}
        for pid in pids:
            with contextlib.suppress(OSError):
                used[pid] = cpu_seconds(pid)
        least = _LEAST_SHARE * (now - self._time)
        busy = [pid for pid, total in used.items() if total - self._used.get(pid, total) >= least]
        self._time, self._used = now, used
        self._next_scan = {pid: due for pid, due in self._next_scan.items() if pid in busy}
        return busy

    def running_threads(self, process: Process) -> list[int]:
        start = time.monotonic()
        if start < self._next_scan.get(process.pid, 0):
            return []
        running, cpu = [], time.thread_time()
        for tid in process.threads():
            with contextlib.suppress(OSError):
                if Stat.read(process.folder / f"task/{tid}").state == "R":
                    running.append(tid)
        self._next_scan[process.pid] = start + (time.thread_time() - cpu) / _THREAD_SCAN_SHARE
        return running


def busy_processes() -> list[Process]:
    """Returns every user process that burns CPU right now."""
    busy_threads, pids = BusyThreads(), [pid for pid in all_pids() if pid != os.getpid()]
    busy_threads.busy_pids(pids)
    time.sleep(_SURVEY_SECONDS)
    found = []
    for pid in busy_threads.busy_pids(pids):
        with contextlib.suppress(OSError):
            if not Stat.read(Path(f"/proc/{pid}")).is_kernel_thread:
                found.append(Process(pid))
    return found

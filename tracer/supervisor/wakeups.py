"""What the kernel knows about a sleep that ptrace has cut short. bpf/wakeups.c notes it."""

import ctypes
import time
from dataclasses import dataclass

from tracer.abi import struct
from tracer.kernel.programs import Programs

# Its resolution is one tick of the kernel's clock.
_CLOCK_MONOTONIC_COARSE = 6


@dataclass(frozen=True)
class TimeOut:
    # On the monotonic clock.
    deadline: float
    # How often the thread had gone to sleep by then.
    sleeps: int


class Wakeups:
    def __init__(self) -> None:
        self._programs = Programs(["wakeups.c"])
        self._programs.run("note_supervisor")
        self._watches_threads = False

    def watch(self) -> None:
        for tracepoint in ("hrtimer_cancel", "timer_cancel"):
            self._programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")

    def watch_threads(self) -> None:
        """Slows every system call on the host a little, so it waits for a second thread."""
        if not self._watches_threads:
            self._watches_threads = True
            self._programs.attach_tracepoint("sys_exit", "on_call_return")
            self._programs.attach_tracepoint("signal_generate", "on_signal_sent")

    def stop_watching(self) -> None:
        self._watches_threads = False
        self._programs.detach()

    def take_time_out(self, tid: int) -> TimeOut | None:
        table, key = self._programs.maps["time_outs"], ctypes.c_uint32(tid)
        if not (found := table.get(key, struct.time_out)):
            return None
        table.delete(key)
        ticks = found.ticks * time.clock_getres(_CLOCK_MONOTONIC_COARSE)
        return TimeOut(found.time / 1e9 + ticks, found.sleeps)

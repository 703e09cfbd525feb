"""What the kernel knows about a sleep that ptrace has cut short. bpf/ptrace/wakeups.c notes it."""

import ctypes
import time
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tracer.abi import struct
from tracer.kernel.programs import TRACEPOINT, Programs
from tracer.process.ptrace.blocking_calls import Call

# Its resolution is one tick of the kernel's clock.
_CLOCK_MONOTONIC_COARSE = 6
# A thread that was running does not stop at all, if another takes the signal.
_MAX_WAKING_SECONDS = 1


@dataclass(frozen=True)
class TimeOut:
    """When a thread's sleep is due to end, and which of its sleeps that is."""

    # On the monotonic clock.
    deadline: float
    # How often the thread had gone to sleep by then.
    sleeps: int


class Wakeups:
    """The BPF programs that watch the sleeps of threads that are about to be stopped."""

    def __init__(self) -> None:
        self._programs = Programs(["ptrace/wakeups.c"])
        self._programs.run("note_supervisor")
        self._watches_threads = False
        # Loading takes too long for a pause.
        for what in ("socket_minimum", "terminal_minimum", "peek_offset", "time_outs"):
            self._programs.load(f"query_{what}", TRACEPOINT)

    def watch(self) -> None:
        for tracepoint in ("hrtimer_cancel", "timer_cancel"):
            self._programs.attach_tracepoint(tracepoint, f"on_{tracepoint}")
        self._programs.attach_tracepoint("signal_generate", "on_signal_sent")

    def watch_threads(self) -> None:
        """Slows every system call on the host a little, so it waits for a second thread."""
        if not self._watches_threads:
            self._watches_threads = True
            self._programs.attach_tracepoint("sys_exit", "on_call_return")

    def stop_watching(self) -> None:
        self._watches_threads = False
        self._programs.detach()

    def with_file_options(self, call: Call) -> Call:
        if not (call.is_on_socket or (call.reads and call.is_on_terminal)):
            return call
        folder = Path(f"/proc/{call.tid}")

        def query(what: str) -> int:
            return self._programs.query(f"query_{what}", folder, call.arguments[0] % 2**32)

        if not call.is_on_socket:
            return replace(call, least=query("terminal_minimum"))
        return replace(
            call,
            least=query("socket_minimum") if call.reads else 0,
            has_peek_offset=call.peeks_again and bool(query("peek_offset")),
            is_timed=bool(query("time_outs")),
        )

    def expects_stop(self, tids: Container[int]) -> bool:
        """Whether one of these threads has yet to stop for an ignored signal that woke it."""
        woken, times = self._programs.maps["expected_stops"].read_all(np.uint32, np.int64)
        return any(
            tid in tids and time.monotonic() - sent / 1e9 < _MAX_WAKING_SECONDS
            for tid, sent in zip(woken.tolist(), times.tolist(), strict=True)
        )

    def on_stop(self, tid: int) -> TimeOut | None:
        """Returns the time-out of the sleep that the thread was woken from."""
        table, key = self._programs.maps["time_outs"], ctypes.c_uint32(tid)
        self._programs.maps["expected_stops"].delete(key)
        if not (found := table.get(key, struct.time_out)):
            return None
        table.delete(key)
        # Part of the present tick has gone, and no time-out may end early.
        ticks = (found.ticks + bool(found.ticks)) * time.clock_getres(_CLOCK_MONOTONIC_COARSE)
        return TimeOut(found.time / 1e9 + ticks, found.sleeps)


class UnwatchedWakeups:
    """Stands in for `Wakeups` where there is no BPF. It knows of no time-out."""

    def watch(self) -> None:
        pass

    watch_threads = stop_watching = watch

    def with_file_options(self, call: Call) -> Call:
        return call

    def expects_stop(self, tids: Container[int]) -> bool:
        return False

    def on_stop(self, tid: int) -> None:
        return None


AnyWakeups = Wakeups | UnwatchedWakeups

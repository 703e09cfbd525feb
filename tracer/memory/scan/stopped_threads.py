"""Reads threads' registers with no BPF, by stopping each thread for a moment.

With no BPF, the supervisor cannot tell how much of a time-out is left. So a thread that may wait
for one is stopped only just after it has gone to sleep.
"""

import contextlib
import itertools
import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.memory.scan.live import stopped_thread
from tracer.memory.scan.snapshot import PAUSE_SECONDS
from tracer.process.image.image import ThreadState
from tracer.process.image.memory import Checkpoint
from tracer.process.proc.process import Process, read_status
from tracer.process.proc.threads import Wait, current_wait
from tracer.process.ptrace.blocking_calls import Call, is_mid_transfer, longest_time_out
from tracer.process.ptrace.session import TooSlow
from tracer.process.ptrace.supervisor import PtraceSupervisor

# A stop may stretch a time-out by this much. Then how long to wait for threads, and how often.
_MOST_STRETCH, _PATIENCE_SECONDS, _POLL_SECONDS = 0.05, 1.2, 0.004
_THREADS_IN_A_PAUSE = 8
# One for the stop, and one for the sleep after it.
_SLEEPS_FOR_A_STOP = 2


class StoppedThreads:
    """The registers that each thread had at its stop, which hold until it runs again."""

    def __init__(
        self, supervisor: PtraceSupervisor, process: Process, checkpoint: Checkpoint
    ) -> None:
        self._process = process
        self._states: dict[int, ThreadState] = {}
        # Where each slept before its stop, and how many sleeps it may have had by now.
        self._waits: dict[int, tuple[Wait | None, int]] = {}
        # When each was last seen with fewer sleeps than now, and when it was last seen at all.
        self._sleeps: dict[int, tuple[int, float, float]] = {}
        self.longest_pause = 0.0
        deadline = time.monotonic() + _PATIENCE_SECONDS
        pending = process.live_threads()
        with contextlib.suppress(PermissionError):
            while pending and time.monotonic() < deadline:
                checkpoint()
                ready = (tid for tid in pending if self.may_stop(tid))
                if self._stop(supervisor, list(itertools.islice(ready, _THREADS_IN_A_PAUSE))):
                    deadline = max(deadline, time.monotonic() + _MOST_STRETCH)
                else:
                    supervisor.let_go()
                    time.sleep(_POLL_SECONDS)
                pending = [tid for tid in pending if tid not in self._states and _exists(tid)]
        supervisor.let_go()
        self.unread = {Caveat(CaveatKind.UNREAD_REGISTERS, name=str(tid)) for tid in pending[:1]}

    def state(self, tid: int) -> ThreadState:
        if not (known := self._states.get(tid)):
            return state_in_proc(tid)
        wait = current_wait(tid)
        before, most_sleeps = self._waits[tid]
        # restart_syscall takes the place of some calls.
        is_same = wait and before and replace(wait, number=0) == replace(before, number=0)
        is_current = bool(is_same) and self._count_sleeps(tid) <= most_sleeps
        return replace(known, sp=wait.sp if wait else known.sp, is_in_call=is_current)

    def may_stop(self, tid: int) -> bool:
        with contextlib.suppress(OSError):
            self._count_sleeps(tid)
            if not (wait := current_wait(tid)):
                return True
            asleep_for = time.monotonic() - self._sleeps[tid][1]
            time_out = longest_time_out(Call(tid, wait.name, wait.arguments))
            return min(asleep_for, time_out) <= _MOST_STRETCH and not is_mid_transfer(tid)
        return False

    def _stop(self, supervisor: PtraceSupervisor, tids: list[int]) -> bool:
        if not tids:
            return False
        with contextlib.suppress(TooSlow, ProcessLookupError, FileNotFoundError):
            for tid in tids:
                self._waits[tid] = current_wait(tid), self._count_sleeps(tid) + _SLEEPS_FOR_A_STOP
            with supervisor.paused(self._process, tids, PAUSE_SECONDS) as hold:
                self._states |= {each.tid: stopped_thread(each) for each in hold.threads}
        self.longest_pause = max(self.longest_pause, supervisor.pause_seconds)
        return any(tid in self._states for tid in tids)

    def _count_sleeps(self, tid: int) -> int:
        now = time.monotonic()
        count = int(read_status(self._process.folder / f"task/{tid}")["voluntary_ctxt_switches"])
        known, since, seen = self._sleeps.get(tid, (count, -math.inf, now))
        self._sleeps[tid] = count, since if count == known else seen, now
        return count


def state_in_proc(tid: int) -> ThreadState:
    """Returns the little that /proc tells: a sleeping thread's stack pointer and arguments."""
    wait = current_wait(tid)
    values = np.array(wait.arguments if wait else (), np.uint64)
    return ThreadState(tid, wait.sp if wait else 0, 0, values, is_in_call=bool(wait))


def _exists(tid: int) -> bool:
    return Path(f"/proc/{tid}").exists()

"""Finds the children that are stuck, before exec, on a lock that nobody is left to release."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tracer.analysis.blame import fork_handler_index
from tracer.capture.model.stacks import Stack
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process, own_id
from tracer.process.proc.threads import Wait, activity, current_wait
from tracer.recording.stacks.collector import RawStack
from tracer.recording.syscalls.constants import FUTEX_COMMANDS
from tracer.recording.syscalls.notation import call_text
from tracer.recording.syscalls.record import RawCall
from tracer.recording.syscalls.recorder import SyscallRecorder

HANG_SECONDS = 5

_ROUND_SECONDS = 0.5
# Where a pthread_mutex_t keeps its owner's thread id.
_MUTEX_OWNER_OFFSET = 8
_CONDITION = re.compile(r"pthread_cond_|pthread_barrier_|pthread_\w*join|cnd_\w*wait")
_SEMAPHORE = re.compile(r"sem_\w*wait|PyThread_acquire_lock")


@dataclass(frozen=True)
class Hang:
    """A child that is stuck, with its stack and the call in which it waits."""

    process: Process
    lineage: Any
    stack: RawStack
    call: str


@dataclass
class _Sleep:
    wait: Wait
    sleeps: int
    since: float
    is_judged: bool = False


class HangDetector:
    """Checks the children that have not called exec, for one that waits on a lock."""

    def __init__(self, recorder: SyscallRecorder) -> None:
        self._recorder = recorder
        self._asleep: dict[int, _Sleep] = {}
        self._next_round = 0.0

    def poll(self, elapsed: float) -> Iterator[Hang]:
        if elapsed < self._next_round:
            return
        members = self._recorder.members()
        pids = members["pid"][members["lineage"]["has_execed"] == 0].tolist()
        # A daemon with thousands of workers is looked at less often.
        self._next_round = elapsed + max(_ROUND_SECONDS, len(pids) / 200)
        earlier, self._asleep = self._asleep, {}
        for pid in pids:
            with contextlib.suppress(OSError):
                if hang := self._check(Process(pid), earlier.get(pid), elapsed):
                    yield hang

    def _check(self, process: Process, earlier: _Sleep | None, elapsed: float) -> Hang | None:
        wait = current_wait(process.pid)
        if not wait or wait.name != "futex":
            return None
        sleep = _Sleep(wait, activity(process, process.pid).sleeps, elapsed)
        if earlier and (earlier.wait, earlier.sleeps) == (wait, sleep.sleeps):
            sleep = earlier
        self._asleep[process.pid] = sleep
        if sleep.is_judged or elapsed - sleep.since < HANG_SECONDS:
            return None

        sleep.is_judged = True
        stacks, entry = self._recorder.stacks, self._recorder.kernel.traced(process)
        raw = stacks.of_waiting_thread(process, process.pid)
        if entry and _is_inherited_lock(process, wait, stacks.named([raw])[0], entry.lineage):
            call = call_text(RawCall.in_progress(wait.number, wait.arguments))
            return Hang(process, entry.lineage, raw, call)
        return None


def _is_inherited_lock(process: Process, wait: Wait, stack: Stack, lineage: Any) -> bool:
    address, operation, expected, timeout = wait.arguments[:4]
    if fork_handler_index(stack) is not None:
        return True
    # Another process can release a lock in shared memory.
    if any(m.start <= address < m.end and not m.is_private for m in read_mappings(process)):
        return False
    functions = " ".join(frame.function or "" for frame in stack.frames)
    threads = process.threads()
    if _CONDITION.search(functions):
        return False
    if len(threads) > 1:
        owner = int.from_bytes(process.read(address + _MUTEX_OWNER_OFFSET, 4), "little")
        ours = {own_id(process.folder / f"task/{tid}") for tid in threads}
        return "mutex" in functions and owner not in (0, *ours)
    # Python's locks are semaphores. One can have been held at the fork only by another thread.
    if _SEMAPHORE.search(functions):
        return lineage.parent_threads > 1 and not timeout
    return expected % 2**32 != 0 or "LOCK_PI" in FUTEX_COMMANDS.get(operation & 127, "")

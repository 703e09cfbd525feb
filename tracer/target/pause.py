"""Stopping some threads of a process for a moment, so that nobody can tell afterwards."""

import contextlib
import gc
import math
import os
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tracer.target.interruption import restart_call
from tracer.target.process import Stat
from tracer.target.ptrace import Request, Tracee
from tracer.target.threads import must_not_be_stopped

_NAP_SECONDS = 0.00005
_STOP_SECONDS = 1
_STRAGGLER_SECONDS, _LONGEST_NAP_SECONDS = 5, 0.01


class TooSlow(Exception):
    """The work does not fit into the pause."""


@dataclass
class Pause:
    limit: float
    started: float = 0
    seconds: float = 0
    threads: list[Tracee] = field(default_factory=list)

    def check(self, limit: float = math.inf) -> None:
        if time.monotonic() - self.started > min(limit, self.limit):
            raise TooSlow


@contextlib.contextmanager
def paused(tids: Iterable[int], pause: Pause) -> Iterator[None]:
    """Raises PermissionError if a debugger has one of them, and TooSlow if one does not stop."""
    seized: list[Tracee] = []
    with _undisturbed(pause.limit):
        try:
            for tid in tids:
                with contextlib.suppress(ProcessLookupError):
                    seized.append(Tracee.seize(tid))
            pause.started = time.monotonic()
            for tracee in seized:
                _interrupt(tracee)
            waiting = seized
            while waiting := [each for each in waiting if not _has_stopped(each)]:
                pause.check(_STOP_SECONDS)
                time.sleep(_NAP_SECONDS)
            pause.threads = [tracee for tracee in seized if tracee.stop]
            yield
        finally:
            stragglers = [tracee for tracee in seized if not _detach(tracee)]
            pause.seconds = time.monotonic() - pause.started if pause.started else 0
            let_go(stragglers)


def let_go(tracees: Iterable[Tracee]) -> None:
    """ptrace can let go only of a stopped thread, and one may wait for another, as in vfork.

    So none is waited for alone. The kernel lets go of any that is left when memtrace exits.
    """
    waiting, nap = {tracee.tid: tracee for tracee in tracees}, _NAP_SECONDS
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while waiting and time.monotonic() < deadline:
        for tracee in list(waiting.values()):
            with contextlib.suppress(ProcessLookupError):
                if _has_stopped(tracee) and (tid := tracee.newborn()):
                    waiting.setdefault(tid, Tracee(tid))
            if _detach(tracee) or _is_dead(tracee):
                del waiting[tracee.tid]
            elif not must_not_be_stopped(tracee.tid):
                _interrupt(tracee)
        time.sleep(nap)
        nap = min(2 * nap, _LONGEST_NAP_SECONDS)


def _interrupt(tracee: Tracee) -> None:
    with contextlib.suppress(ProcessLookupError):
        tracee.request(Request.INTERRUPT)


def _has_stopped(tracee: Tracee) -> bool:
    """Also if it is gone."""
    try:
        if not tracee.wait(block=False):
            return False
        restart_call(tracee)
    except ProcessLookupError:
        tracee.stop = None
    return True


def _is_dead(tracee: Tracee) -> bool:
    """A main thread that has exited never stops again, and its end is not reported either."""
    try:
        is_dead = Stat.read(Path(f"/proc/{tracee.tid}/task/{tracee.tid}")).is_dead
        tracee.wait(block=False)
        return is_dead
    except (ProcessLookupError, FileNotFoundError):
        return True


def _detach(tracee: Tracee) -> bool:
    if not tracee.stop:
        return False
    with contextlib.suppress(ProcessLookupError):
        tracee.detach()
    return True


@contextlib.contextmanager
def _undisturbed(limit: float) -> Iterator[None]:
    """Whatever delays memtrace now delays the target: the scheduler, Ctrl-Z, garbage collection."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP, signal.SIGCHLD})
    gc.disable()
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    if limit < 1:
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, priority)
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

"""Stopping some threads of a process for a moment, so that nobody can tell afterwards."""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tracer.target.ptrace import Request, Tracee

_NAP_SECONDS = 0.00005
_STRAGGLER_SECONDS = 10


class TooSlow(Exception):
    """The work does not fit into the pause."""


@dataclass
class Pause:
    limit: float
    started: float = 0
    seconds: float = 0
    threads: list[Tracee] = field(default_factory=list)

    def check(self) -> None:
        if time.monotonic() - self.started > self.limit:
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
                pause.check()
                time.sleep(_NAP_SECONDS)
            pause.threads = [tracee for tracee in seized if tracee.stop]
            yield
        finally:
            stragglers = [tracee for tracee in seized if not _let_go(tracee)]
            pause.seconds = time.monotonic() - pause.started if pause.started else 0
            # ptrace can let go only of a stopped thread. One in disk I/O stops when that ends.
            deadline = time.monotonic() + _STRAGGLER_SECONDS
            while stragglers and time.monotonic() < deadline:
                time.sleep(_NAP_SECONDS)
                stragglers = [tracee for tracee in stragglers if not _let_go(tracee)]


def _interrupt(tracee: Tracee) -> None:
    with contextlib.suppress(ProcessLookupError):
        tracee.request(Request.INTERRUPT)


def _has_stopped(tracee: Tracee) -> bool:
    try:
        if not tracee.wait(block=False):
            return False
        tracee.hide_interruption()
    except ProcessLookupError:
        tracee.stop = None
    return True


def _let_go(tracee: Tracee) -> bool:
    if not tracee.stop and not _has_stopped(tracee):
        _interrupt(tracee)
        return False
    if tracee.stop:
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

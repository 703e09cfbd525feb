"""The supervisor's own process. It outlives memtrace for as long as a target's call needs it."""

import contextlib
import ctypes
import gc
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.libc import system_call
from tracer.process.proc.process import Process
from tracer.process.ptrace.session import Session
from tracer.process.ptrace.wakeups import AnyWakeups, UnwatchedWakeups, Wakeups

NAME = "memtrace-ptrace"
# A method of Session with its arguments; and whether it returned, with what it returned or raised.
Request = tuple[Callable[..., Any], tuple[Any, ...]]
Reply = tuple[bool, Any]
_LEAVING_SECONDS = 0.05


class _SessionThread(threading.Thread):
    """Only the main thread talks to memtrace, so a session never waits for it."""

    def __init__(self, session: Session, wakeups: AnyWakeups) -> None:
        super().__init__()
        self._session = session
        self._wakeups = wakeups
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._lock = threading.Lock()
        self._request: Request | None = None
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._is_over = False

    def submit(self, request: Request) -> Reply | None:
        """Returns the reply.

        If the session is over, it reports any bug that ended it, and then returns None.
        """
        with self._lock:
            if self._is_over:
                return None if self._replies.empty() else self._replies.get()
            self._request = request
            os.eventfd_write(self._wake_fd, 1)
        return self._replies.get()

    def finish(self, seconds: float | None = None) -> bool:
        """Waits until the kernel has let go of the session's threads. Returns whether it has."""
        self.join(seconds)
        if self.is_alive():
            return False
        while Path(f"/proc/self/task/{self.native_id}").exists():
            time.sleep(0.0001)
        os.close(self._wake_fd)
        self._wakeups.stop_watching()
        return True

    def run(self) -> None:
        try:
            while not self._is_over:
                self._session.work(self._wake_fd)
                with self._lock:
                    if request := self._request:
                        self._request = None
                        os.eventfd_read(self._wake_fd)
                        self._replies.put(_attempt(request[0], self._session, *request[1]))
                    else:
                        # Only now, when no other thread wants Python's lock, is the end quick.
                        self._is_over = self._session.is_over()
        except BaseException:
            # Every thread is let go, and memtrace learns why at its next request.
            with self._lock:
                self._is_over = True
                self._replies.put((False, RuntimeError(traceback.format_exc(-3))))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return True, function(*arguments)
    except Exception as error:
        return False, error


def serve(connection: Connection, news_fd: int, *, has_bpf: bool) -> NoReturn:
    """Runs in a fork of memtrace."""
    try:
        _stand_alone([connection.fileno(), news_fd])
        is_ready, wakeups = _attempt(Wakeups if has_bpf else UnwatchedWakeups)
        owner, signal_fd = Process(os.getppid()), _child_signal_fd()
        connection.send((is_ready, None if is_ready else wakeups))
        running: _SessionThread | None = None
        with contextlib.suppress(EOFError, OSError):
            while is_ready and (request := connection.recv()):
                while not (reply := running and running.submit(request)):
                    if running:
                        running.finish()
                    wakeups.watch()
                    running = _SessionThread(Session(wakeups, owner, signal_fd, news_fd), wakeups)
                    running.start()
                if request[0] is Session.leave and running and running.finish(_LEAVING_SECONDS):
                    running = None
                connection.send(reply)
        if running:
            running.submit((Session.leave, ()))
            running.finish()
    finally:
        os._exit(0)


def _stand_alone(kept_fds: list[int]) -> None:
    """Leaves memtrace's terminal, signals and descriptors. A probe lasts while its own is open."""
    gc.freeze()
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null, descriptor)
    for entry in list(Path("/proc/self/fd").iterdir()):
        if int(entry.name) not in (0, 1, 2, *kept_fds):
            with contextlib.suppress(OSError):
                os.close(int(entry.name))
    Path("/proc/self/comm").write_text(NAME)
    with contextlib.suppress(PermissionError):
        Path("/proc/self/oom_score_adj").write_text("-1000")


def _child_signal_fd() -> int:
    """Returns a descriptor for SIGCHLD.

    It also raises the priority, since whatever delays the supervisor delays a target.
    """
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(2))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    mask = ctypes.c_uint64(1 << signal.SIGCHLD - 1)
    return system_call(SYSTEM_CALLS["signalfd4"], -1, ctypes.addressof(mask), 8, os.O_NONBLOCK)

"""memtrace's side of the supervisor."""

import contextlib
import gc
import multiprocessing.connection
import os
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection
from typing import Any, Concatenate

from tracer.errors import MemtraceError
from tracer.process.proc.process import Process
from tracer.process.ptrace.helper import NAME, serve
from tracer.process.ptrace.holds import Hold, HoldPolicy, Reason
from tracer.process.ptrace.launch import Launch, no_ptrace
from tracer.process.ptrace.session import Session, TooSlow
from tracer.process.ptrace.tracee import Tracee

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 0.2


class PtraceSupervisor:
    """Its process starts when it is first needed."""

    def __init__(self, *, has_bpf: bool = True) -> None:
        self._has_bpf = has_bpf
        # Readable when `holds` has something.
        self.ready_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._connection: Connection | None = None
        self._process: Process | None = None
        self._is_supervising = False
        # The last pause's length.
        self.pause_seconds = 0.0

    def supervise(self, process: Process, how: HoldPolicy) -> None:
        """Raises PermissionError if a debugger has it."""
        self._call(Session.supervise, process.pid, how)
        self._is_supervising = True

    def start_command(self, launch: Launch, how: HoldPolicy) -> Hold:
        """Runs it until its libraries are mapped. It is killed unless that hold is released."""
        first: list[Hold] = []

        def wait_for_exec() -> None:
            while not first:
                multiprocessing.connection.wait([self.ready_fd, launch.process.exit_fd])
                first.extend(each for each in self.holds() if each.pid == launch.process.pid)
                if launch.process.has_exited:
                    raise ProcessLookupError
            if first[0].reason != Reason.EXEC:
                self.release(first[0])
                raise ProcessLookupError

        try:
            self._call(Session.supervise, launch.process.pid, how, True)
        except PermissionError:
            raise no_ptrace() from None
        self._is_supervising = True
        launch.execute(wait_for_exec)
        return first[0]

    def holds(self) -> Iterator[Hold]:
        """The new ones, or as many as there is time for. Each must be released."""
        try:
            os.eventfd_read(self.ready_fd)
        except BlockingIOError:
            return
        deadline = time.monotonic() + _POLL_SECONDS
        while hold := self._call(Session.next_hold):
            yield hold
            if time.monotonic() > deadline:
                os.eventfd_write(self.ready_fd, 1)
                return

    def renew(self, hold: Hold) -> bool:
        """Returns whether it has lasted until now."""
        return self._call(Session.renew, hold.number)

    def release(self, hold: Hold, *, for_good: bool = False) -> bool:
        """Returns whether it had lasted until now."""
        return self._call(Session.release, hold.number, for_good)

    def run_on[T](self, hold: Hold, tid: int, job: Callable[[Tracee], T]) -> T:
        """Runs a job that can be pickled, in the supervisor. Raises TooSlow if the hold is over."""
        return self._call(Session.run_on, hold.number, tid, job)

    def read_pages(self, process: Process, pages: list[int]) -> list[bytes]:
        """Reads pages, protected ones too.

        One that cannot be read has no bytes. Raises PermissionError if a debugger has it.
        """
        return self._call(Session.read_pages, process.pid, pages)

    def replace(self, process: Process, address: int, old: bytes, new: bytes) -> None:
        """Writes to a read-only page too, unless it no longer has the old bytes."""
        self._call(Session.replace, process.pid, address, old, new)

    def stop_supervising(self) -> int:
        """Returns how many holds were too many to report."""
        was_supervising, self._is_supervising = self._is_supervising, False
        return self._call(Session.stop_supervising) if was_supervising else 0

    @contextlib.contextmanager
    def paused(self, process: Process, tids: Collection[int], limit: float) -> Iterator[Hold]:
        """Raises TooSlow if the pause ended early, and PermissionError if a debugger has it."""
        self.pause_seconds = 0
        self._start()
        with _undisturbed(limit):
            hold = self._call(Session.pause, process.pid, tids, limit)
            try:
                if hold.seconds is None:
                    yield hold
                else:
                    raise TooSlow
            finally:
                has_lasted, self.pause_seconds = self._call(Session.end_pause)
        if not has_lasted:
            raise TooSlow

    def let_go(self) -> None:
        """Ends the tracing that pauses have begun, unless some process is supervised."""
        if self._connection and not self._is_supervising:
            self._call(Session.leave)

    def close(self) -> None:
        if self._connection and self._process:
            with contextlib.suppress(MemtraceError):
                self._call(Session.leave)
            self._connection.close()
            self._process.wait_for_exit(_EXIT_SECONDS)
            os.waitpid(self._process.pid, os.WNOHANG)
        os.close(self.ready_fd)

    def _call[**P, T](
        self, method: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        connection = self._start()
        with contextlib.suppress(BrokenPipeError):
            connection.send((method, args))
        result: T = _receive(connection)
        return result

    def _start(self) -> Connection:
        if not self._connection:
            ours, theirs = multiprocessing.Pipe()
            if not (pid := os.fork()):
                serve(theirs, self.ready_fd, has_bpf=self._has_bpf)
            theirs.close()
            _receive(ours)
            self._connection, self._process = ours, Process(pid)
        return self._connection


def _receive(connection: Connection) -> Any:
    try:
        has_returned, value = connection.recv()
    except EOFError, ConnectionError:
        raise MemtraceError(
            f"memtrace's helper process, {NAME}, was killed.", "Run the command again."
        ) from None
    if not has_returned:
        raise value
    return value


@contextlib.contextmanager
def _undisturbed(limit: float) -> Iterator[None]:
    """A short pause has no time to spare for the scheduler, or for garbage collection."""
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

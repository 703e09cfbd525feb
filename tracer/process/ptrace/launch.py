"""Starting a command, and holding it until its probes are in place."""

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tracer.errors import MemtraceError
from tracer.libc import pidfd_send_signal
from tracer.process.proc.process import Process, descendants
from tracer.process.ptrace.tracee import KILL_IF_TRACER_DIES, Event, Tracee

_GRACE_SECONDS = 2


class Launch:
    """A command that waits before its exec, until something is ready to hold it just after."""

    def __init__(self, command: Sequence[str], *, output_to_stderr: bool = False) -> None:
        go_read, go_write = os.pipe()
        failure_read, failure_write = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(go_write)
            _become(command, go_read, failure_write, output_to_stderr)
        os.close(go_read)
        os.close(failure_write)
        self._program, self._go, self._failure = command[0], go_write, failure_read
        self.process = Process(pid)
        self._tracee = Tracee(pid)
        self._is_held = True

    def execute(self, wait_for_exec: Callable[[], None]) -> None:
        """Runs the command, which the caller has seized.

        The wait raises ProcessLookupError if it ends first.
        """
        with os.fdopen(self._go, "wb", 0) as go, os.fdopen(self._failure, "rb") as failure:
            go.write(b"!")
            try:
                wait_for_exec()
            except ProcessLookupError:
                raise _not_started(self._program, int(failure.read() or errno.EINTR)) from None
        self.process.name = self.process.read_name()

    def execute_and_hold(self) -> None:
        """Runs the command, and holds it until `release`."""

        def wait_for_exec() -> None:
            while self._tracee.next_stop().event != Event.EXEC:
                self._tracee.resume()

        try:
            self._tracee = Tracee.seize(self.process.pid, Event.EXEC.option | KILL_IF_TRACER_DIES)
        except PermissionError:
            raise no_ptrace() from None
        self.execute(wait_for_exec)

    def release(self) -> None:
        self._is_held = False
        if self._tracee.stop:
            with contextlib.suppress(ProcessLookupError):
                self._tracee.detach()

    def finish(self) -> bool:
        """Asks the command and its descendants to end. Returns whether the command is gone."""
        family = [self.process]
        for pid, _, _ in () if self.process.has_exited else descendants(self.process.pid):
            with contextlib.suppress(OSError):
                family.append(Process(pid))
        for process in family:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(
                    process.exit_fd, signal.SIGKILL if self._is_held else signal.SIGTERM
                )
        if has_exited := self.process.wait_for_exit(_GRACE_SECONDS):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.process.pid, 0)
        return has_exited


def no_ptrace() -> MemtraceError:
    return MemtraceError(
        "memtrace may not use ptrace, which it needs to hold a command at its start.",
        "Start the command yourself, and trace it with -p PID.",
    )


def _become(command: Sequence[str], go: int, failure: int, output_to_stderr: bool) -> NoReturn:
    try:
        # Python ignores these two, and adds to its environment. The command inherits neither.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        environment = dict(entry.split(b"=", 1) for entry in entries if b"=" in entry[1:])
        if output_to_stderr:
            os.dup2(2, 1)
        if os.read(go, 1):
            os.execvpe(command[0], list(command), environment)
    except OSError as error:
        os.write(failure, str(error.errno).encode())
    finally:
        os._exit(127)


def _not_started(program: str, code: int) -> MemtraceError:
    remedy = {
        errno.ENOENT: "Check the spelling, or give its full path: sudo has a PATH of its own.",
        errno.EACCES: "Check that it is a file and may be executed (`chmod +x`).",
        errno.ENOEXEC: "A script needs a first line such as `#!/bin/sh`.",
    }.get(code, "Check that it runs without memtrace.")
    return MemtraceError(f"Cannot run {program}: {os.strerror(code)}.", remedy)

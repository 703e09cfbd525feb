"""Starting a command, and holding it until its probes are in place."""

import contextlib
import errno
import os
import select
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tracer.errors import MemtraceError
from tracer.target.loader import loader_breakpoint
from tracer.target.process import Process
from tracer.target.ptrace import KILL_IF_TRACER_DIES, Event, Request, Stop, Tracee
from tracer.target.x86_64 import BREAKPOINT

_GRACE_SECONDS = 2
_OPTIONS = Event.EXEC.option | Event.EXIT.option


class Launch:
    """A command that starts out held, just after its exec."""

    def __init__(self, command: Sequence[str], *, output_to_stderr: bool = False) -> None:
        go_read, go_write = os.pipe()
        failure_read, failure_write = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(go_write)
            _become(command, go_read, failure_write, output_to_stderr)
        os.close(go_read)
        os.close(failure_write)
        with os.fdopen(go_write, "wb", 0) as go, os.fdopen(failure_read, "rb") as failure:
            self.process = Process(pid)
            self._tracee = _seize(pid)
            go.write(b"!")
            try:
                while (stop := self._tracee.next_stop()).event != Event.EXEC:
                    self._tracee.resume(stop)
            except ProcessLookupError:
                raise _not_started(command[0], int(failure.read() or errno.EINTR)) from None
        self.process.name = self.process.read_name()
        self._held: Stop | None = stop
        self._started = False
        self._attached = True

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal."""
        return self._tracee.exit_code

    def load_libraries(self) -> None:
        """Runs the held command until its libraries are mapped, and none has been initialised."""
        stop_at = loader_breakpoint(self.process)
        if stop_at is None:
            return
        address, is_ready = stop_at
        original = self.process.read(address, len(BREAKPOINT))
        self._tracee.request(Request.SETOPTIONS, _OPTIONS | KILL_IF_TRACER_DIES)
        while True:
            self.process.write(address, BREAKPOINT)
            self._run_to_trap(Request.CONT)
            self.process.write(address, original)
            registers = self._tracee.registers()
            registers.rip = address
            self._tracee.set_registers(registers)
            if is_ready():
                return
            self._run_to_trap(Request.SINGLESTEP)

    def release(self, *, keep_watching: bool) -> None:
        """Lets the held command run. While it is watched, `poll` must follow every SIGCHLD."""
        held, self._held, self._started = self._held, None, True
        if held:
            with contextlib.suppress(ProcessLookupError):
                self._tracee.request(Request.SETOPTIONS, _OPTIONS)
                self._attached = keep_watching
                (self._tracee.resume if keep_watching else self._tracee.detach)(held)

    def poll(self, on_exec: Callable[[], None], on_exit: Callable[[], None]) -> None:
        """Passes signals on to the command. It is held while a callback runs."""
        with contextlib.suppress(ProcessLookupError):
            while stop := self._tracee.wait(block=False):
                self._held = stop
                if stop.event == Event.EXEC:
                    on_exec()
                elif stop.event == Event.EXIT:
                    on_exit()
                self.release(keep_watching=True)

    def finish(self) -> bool:
        """Asks the command to end, as `timeout` would. Returns whether it is gone."""
        with contextlib.suppress(ProcessLookupError):
            if not self._started:
                signal.pidfd_send_signal(self.process.exit_fd, signal.SIGKILL)
                while True:
                    self._tracee.resume(self._tracee.next_stop())
            if self._attached and not self._held:
                self._tracee.request(Request.INTERRUPT)
                self._held = self._tracee.next_stop()
            self.release(keep_watching=False)
            signal.pidfd_send_signal(self.process.exit_fd, signal.SIGTERM)
            select.select([self.process.exit_fd], [], [], _GRACE_SECONDS)
            self._tracee.wait(block=False)
        return self.process.has_exited

    def _run_to_trap(self, request: Request) -> None:
        self._held = None
        self._tracee.request(request)
        while (stop := self._tracee.next_stop()) != Stop(Event.NONE, signal.SIGTRAP):
            self._tracee.resume(stop)
        # The trap is memtrace's own, and is not handed to the command.
        self._held = Stop(Event.STOP, signal.SIGTRAP)


def _seize(pid: int) -> Tracee:
    try:
        return Tracee(pid, _OPTIONS | KILL_IF_TRACER_DIES)
    except PermissionError:
        raise MemtraceError(
            "memtrace may not use ptrace, which it needs to hold a command at its start.",
            "Start the command yourself, and trace it with -p PID.",
        ) from None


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

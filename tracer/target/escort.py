"""Stays attached to processes, to hold them at an exec, at their exit and, if asked, at a fork."""

import contextlib
import mmap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.interruption import Restart, hide_ignored_signal
from tracer.target.mappings import read_mappings
from tracer.target.pause import let_go
from tracer.target.process import Process, Stat, read_status
from tracer.target.ptrace import Event, Request, Tracee, next_with_news

_AT_BASE = 7
_MAX_LOADER_STOPS = 100_000
_GATHER_SECONDS = 1
_POLL_SECONDS = 0.1


class Listener(Protocol):
    """The process is held while one of these runs."""

    def on_fork(self, process: Process) -> None: ...
    def on_exec(self, process: Process, tracee: Tracee) -> None: ...
    def on_exit(self, process: Process, threads: Sequence[Tracee]) -> None: ...


def load_libraries(process: Process, tracee: Tracee) -> None:
    """Runs a process from its exec until its libraries are mapped, and none has been initialised.

    That is when the loader makes relocated data read-only: glibc's does its own last, and musl's
    never does its own. A breakpoint would find the place too, but would kill the process if
    memtrace died first.
    """
    if not (base := process.auxiliary_vector().get(_AT_BASE)):
        return
    mappings = read_mappings(process)
    loader = next(each for each in mappings if each.start == base)
    end = max(each.end for each in mappings if each.inode == loader.inode)
    awaited = (
        range(base, end)
        if loader.name.startswith("ld-") and "musl" not in loader.name
        else range(2**64)
    )
    for _ in range(_MAX_LOADER_STOPS):
        tracee.resume(Request.SYSCALL)
        if tracee.next_stop().is_system_call:
            call = tracee.registers()
            has_protected = (call.orig_rax, call.rdx, call.rax) == (
                SYSTEM_CALLS["mprotect"],
                mmap.PROT_READ,
                0,
            )
            # A call from outside the loader means that it is done, whatever it did.
            if (has_protected and call.rdi in awaited) or not base <= call.rip < end:
                return


class Escort:
    """Their signals pass through memtrace, so `poll` must follow every SIGCHLD."""

    def __init__(self, listener: Listener, *, follow_forks: bool) -> None:
        self._listener = listener
        events = [Event.EXEC, Event.EXIT, Event.CLONE, *[Event.FORK, Event.VFORK] * follow_forks]
        self._options = sum(event.option for event in events)
        self._tracees: dict[int, Tracee] = {}
        # Those that their parents have announced, and that have yet to stop for the first time.
        self._newborn: set[int] = set()
        self._restarts: dict[int, Restart | None] = {}

    def adopt(self, tracee: Tracee) -> None:
        """Takes a held thread, which runs on at the next `poll`."""
        tracee.set_options(self._options)
        self._tracees[tracee.tid] = tracee

    def seize(self, process: Process) -> None:
        """Raises PermissionError if a debugger has it."""
        tried: set[int] = set()
        while untried := set(process.threads()) - tried:
            for tid in untried:
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    folder = process.folder / f"task/{tid}"
                    # A thread that a seized one has started since is traced already.
                    is_ours = tried and read_status(folder)["TracerPid"] != "0"
                    if not is_ours and not Stat.read(folder).is_dead:
                        self._tracees[tid] = Tracee.seize(tid, self._options)
            tried |= untried

    def poll(self) -> None:
        deadline = time.monotonic() + _POLL_SECONDS
        while self._tracees and time.monotonic() < deadline and (tid := next_with_news()):
            is_new = tid not in self._tracees or tid in self._newborn
            self._newborn.discard(tid)
            tracee = self._tracees.setdefault(tid, Tracee(tid))
            try:
                tracee.next_stop()
            except ProcessLookupError:
                del self._tracees[tid]
                self._restarts.pop(tid, None)
                continue
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                try:
                    self._handle(tracee, is_new)
                finally:
                    if tracee.stop:
                        tracee.resume()

    def release(self) -> None:
        tracees, self._tracees = self._tracees, {}
        let_go(tracees.values())

    def _handle(self, tracee: Tracee, is_new: bool) -> None:
        assert tracee.stop
        if tracee.stop.pending_signal:
            self._restarts[tracee.tid] = hide_ignored_signal(tracee, self._restarts.get(tracee.tid))
        elif (tid := tracee.newborn()) and tid not in self._tracees:
            newborn = Tracee(tid)
            # This fails if it has been born, and has ended, already.
            newborn.wait(block=False)
            self._tracees[tid] = newborn
            self._newborn.add(tid)
        elif is_new or tracee.stop.event in (Event.EXEC, Event.EXIT):
            process = Process(int(read_status(Path(f"/proc/{tracee.tid}"))["Tgid"]))
            if tracee.stop.event == Event.EXEC:
                self._listener.on_exec(process, tracee)
            elif tracee.stop.event == Event.EXIT:
                self._on_thread_exit(process, tracee)
            elif process.pid == tracee.tid:
                self._listener.on_fork(process)

    def _on_thread_exit(self, process: Process, tracee: Tracee) -> None:
        """When the whole process ends, all its threads are held first: their stacks are roots."""
        tids = (tid for tid in process.live_threads() if tid != tracee.tid)
        others = [self._tracees[tid] for tid in tids if tid in self._tracees]
        if others and tracee.registers().orig_rax == SYSTEM_CALLS["exit"]:
            return
        deadline, waiting = time.monotonic() + _GATHER_SECONDS, others
        try:
            while waiting := [each for each in waiting if not _has_reached_exit(each)]:
                # The others go on running if this one was ended by another's exec.
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)
            self._listener.on_exit(process, [tracee, *(each for each in others if each.stop)])
        finally:
            for each in others:
                if each.stop and each.stop.event == Event.EXIT:
                    with contextlib.suppress(ProcessLookupError):
                        each.resume()


def _has_reached_exit(tracee: Tracee) -> bool:
    try:
        stop = tracee.wait(block=False)
    except ProcessLookupError:
        return True
    return stop is not None and stop.event == Event.EXIT

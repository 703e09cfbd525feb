"""The processes that the user chose, from when they are found until they end."""

import contextlib
import resource
import select
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.processes import Ending, ProcessInfo
from tracer.errors import MemtraceError, is_out_of_descriptors
from tracer.process.proc.process import Process, all_pids
from tracer.process.proc.selection import (
    family_of,
    find_by_name,
    find_by_pid,
    find_in_cgroups,
    require_by_name,
    require_in_cgroups,
)
from tracer.process.ptrace.launch import Launch
from tracer.recording.notes import Notes
from tracer.render.caveat_words import describe_caveat
from tracer.render.words import describe_ending
from tracer.session.children import LeftOutChildren
from tracer.session.investigation import Investigation

_WAIT_POLL_SECONDS = 0.05
_YOUNG_SECONDS, _FULL_SCAN_SECONDS = 3, 10
_MAX_EXITED = 1000
_ENOUGH_DESCRIPTORS = 2**16
_EXEC_SECONDS, _RETRY_SECONDS = 3, 0.002


@dataclass(frozen=True)
class Selection:
    """How the user chose the targets: by pid, by name, by cgroup, or as a command to launch."""

    pids: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    wait: bool = False
    # What memtrace itself picked, where the user named nothing.
    found: tuple[Process, ...] = ()
    # Standard output is reserved for memtrace's own JSON.
    command_output_to_stderr: bool = False
    cgroups: tuple[Path, ...] = ()
    # Whether their descendants are targets too.
    follow: bool = False


class Targets:
    """Finds the targets, hands them to an investigation, and notices when they end."""

    def __init__(self, selection: Selection, say: Callable[[str], None]) -> None:
        """Finds the processes, and starts the command but holds it."""
        self.selection = selection
        self._say = say
        # A launched command keeps the old limit.
        limit = _raise_descriptor_limit()
        self._by_pid = [find_by_pid(pid) for pid in selection.pids]
        self._by_name = [] if selection.wait else require_by_name(selection.names)
        self._in_cgroups = require_in_cgroups(selection.cgroups)
        self._left_out = LeftOutChildren()
        self.launch: Launch | None = None
        if selection.command:
            to_stderr = selection.command_output_to_stderr
            self.launch = Launch(selection.command, output_to_stderr=to_stderr)
            resource.prlimit(self.launch.process.pid, resource.RLIMIT_NOFILE, limit)
        self._traced: dict[Process, ProcessInfo] = {}
        self._running: dict[Process, None] = {}
        self._exits = select.epoll()
        self._first_seen: dict[int, float] = {}
        self._next_full_scan = 0.0
        self._refused: list[Process] = []
        self.notes = Notes()

    def hand_to(self, investigation: Investigation) -> None:
        for process in self._by_pid:
            self._add(investigation, process)
        if self.launch:
            self._add(investigation, self.launch.process)
        self._add_named(investigation, list(self.selection.found))
        refusal = self._add_named(investigation, [*self._by_name, *self._in_cgroups])
        if refusal and not self._traced:
            raise refusal
        if self.selection.wait and self.selection.names and not self.rescan(investigation):
            self._say(f"Waiting for a process named {' or '.join(self.selection.names)}.")
            while not self.rescan(investigation):
                time.sleep(_WAIT_POLL_SECONDS)
        self._add_family(investigation)

    def awaits_more(self, investigation: Investigation) -> bool:
        """Whether a target may yet start, after all the others have ended."""
        selection = self.selection
        return bool(selection.cgroups or (investigation.picks_up_restarts and selection.names))

    def add_new(self, investigation: Investigation) -> None:
        """Adds the targets that have started since the last call."""
        if investigation.picks_up_restarts and self.selection.names:
            self.rescan(investigation)
        if self.selection.cgroups:
            members = find_in_cgroups(self.selection.cgroups, self._known_pids())
            self._add_named(investigation, members, is_quiet=True)
        if investigation.picks_up_restarts:
            self._add_family(investigation)
        self._forget_exited()

    def watch_children(self, investigation: Investigation, *, is_last: bool = False) -> None:
        if investigation.minds_children and not self.selection.follow:
            self._left_out.poll(self.running(), is_last=is_last)

    def gaps(self, seconds: float) -> tuple[Caveat, ...]:
        return tuple(self._left_out.gaps(seconds, self.launch.process if self.launch else None))

    def rescan(self, investigation: Investigation) -> bool:
        """Adds the processes that have the names now. Returns whether there was a new one."""
        # A process gets its name at an exec, which is nearly always just after its fork.
        now = time.monotonic()
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in all_pids()}
        is_full, pids = now >= self._next_full_scan, self._first_seen.keys()
        if is_full:
            self._next_full_scan = now + _FULL_SCAN_SECONDS
        seen = self._known_pids()
        young = (
            pid for pid in pids - seen if is_full or now - self._first_seen[pid] < _YOUNG_SECONDS
        )
        known = len(self._traced)
        self._add_named(investigation, find_by_name(self.selection.names, young))
        return len(self._traced) > known

    def running(self) -> list[Process]:
        for descriptor, _ in self._exits.poll(0):
            self._exits.unregister(descriptor)
            (ended,) = (each for each in self._running if each.exit_fd == descriptor)
            del self._running[ended]
            ended.wait_status()
        return list(self._running)

    @property
    def exit_fd(self) -> int:
        """A descriptor that is readable if a target has exited since `running` was called."""
        return self._exits.fileno()

    def describe(self, investigation: Investigation) -> tuple[ProcessInfo, ...]:
        return tuple(
            replace(info, name=process.name, ending=_ending(investigation, process))
            for process, info in self._traced.items()
        )

    def close(self) -> None:
        if self.launch and not self.launch.finish():
            self._say(f"{self.launch.process} did not end on SIGTERM, and is still running.")

    def _known_pids(self) -> set[int]:
        return {each.pid for each in (*self.running(), *self._refused)}

    def _forget_exited(self) -> None:
        self._refused = [process for process in self._refused if not process.has_exited]
        for process in [each for each in self._traced if each not in self._running][:-_MAX_EXITED]:
            del self._traced[process]

    def _add_family(self, investigation: Investigation) -> None:
        if self.selection.follow and investigation.minds_children:
            known = self._known_pids()
            family = [each for each in family_of(self.running()) if each.pid not in known]
            self._add_named(investigation, family, is_quiet=True)

    def _add_named(
        self, investigation: Investigation, processes: list[Process], *, is_quiet: bool = False
    ) -> MemtraceError | None:
        """Adds the processes that match a name, and returns the error of one that was refused.

        One match that cannot be traced does not spoil the others. With `is_quiet`, one that has
        just ended is no news.
        """
        refusal = None
        # A parent comes before the children that share its name.
        for process in sorted(processes, key=lambda each: each.start_time):
            try:
                if not investigation.is_descendant(process):
                    self._add(investigation, process)
            except MemtraceError as error:
                if is_quiet and process.has_exited:
                    continue
                refusal = error
                self._refused.append(process)
                self.notes.add(note := Caveat(CaveatKind.NOT_TRACED, name=error.cause))
                if len(processes) > 1 or self.selection.wait:
                    self._say(describe_caveat(note))
        return refusal

    def _add(self, investigation: Investigation, process: Process) -> None:
        if any(each.pid == process.pid for each in self.running()):
            return
        executable = None
        with contextlib.suppress(OSError):
            executable = str(process.executable())
        try:
            if self.launch and process is self.launch.process:
                investigation.add_launched(self.launch)
                executable = str(process.executable())
            else:
                _add_running(investigation, process)
        except ProcessLookupError, FileNotFoundError:
            ending = describe_ending(_ending(investigation, process) or Ending())
            raise MemtraceError(
                f"{process} {ending} before tracing could start.",
                "To trace a short-lived program from its start, launch it with `-- COMMAND`.",
            ) from None
        self._traced[process] = ProcessInfo(process.pid, process.name, executable)
        self._running[process] = None
        self._exits.register(process.exit_fd, select.EPOLLIN)


def _raise_descriptor_limit() -> tuple[int, int]:
    """Each process, library and probe takes a descriptor. Returns the limit as it was."""
    old = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, max(hard, _ENOUGH_DESCRIPTORS)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return old


def _add_running(investigation: Investigation, process: Process) -> None:
    """Adds a process, and tries again if that fails in passing.

    Much of /proc cannot be read during an exec.
    """
    deadline = time.monotonic() + _EXEC_SECONDS
    while True:
        try:
            return investigation.add(process)
        except OSError as error:
            if process.wait_for_exit(_RETRY_SECONDS):
                raise ProcessLookupError(process.pid) from None
            is_lasting = isinstance(error, PermissionError) or is_out_of_descriptors(error)
            if is_lasting or time.monotonic() > deadline:
                raise


def _ending(investigation: Investigation, process: Process) -> Ending | None:
    if not process.has_exited:
        return None
    status = process.wait_status()
    return investigation.ending_of(process) or Ending.of(status or 0)

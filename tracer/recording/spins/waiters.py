"""Who is blocked, waiting for a process: in wait(), or on a pipe that it holds open."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator

from tracer.capture.model.children import Waiter, WaitKind
from tracer.kernel.uapi import PollRequest
from tracer.process.proc.process import Process, Stat, children_by_parent, own_id, read_text
from tracer.process.proc.threads import Wait, current_wait
from tracer.recording.spins.histories import Histories
from tracer.recording.syscalls.arguments import signed
from tracer.recording.syscalls.record import CallEvent
from tracer.recording.syscalls.structures import descriptors_in
from tracer.structures import array_in

_P_PID = 1
_CLONE_VFORK = 0x4000
_MAX_WATCHED = 1024
_MAX_RELATIVES = 200
_RECENT_CALLS = 8
_TRANSFERS = {"read", "readv", "write", "writev", "splice"}


def find_waiters(process: Process, histories: Histories) -> list[Waiter]:
    """Looks among its ancestors and its siblings, which are the ones that share pipes with it."""
    parent, pipes, waiters = Stat.read(process.folder).parent, _pipes_of(process), []
    for pid in _relatives(process.pid, parent):
        with contextlib.suppress(OSError):
            other = Process(pid)
            for tid in other.threads():
                if not (wait := current_wait(tid)):
                    continue
                if pid == parent and _waits_for_child(wait, process):
                    waiters.append(Waiter(pid, other.name, WaitKind.CHILD, wait.name))
                elif pipes & _awaited_pipes(other, wait):
                    waiters.append(Waiter(pid, other.name, WaitKind.PIPE, wait.name))
                elif pid == parent and _asked_about(
                    histories.of_sleeping_thread(other, tid), process
                ):
                    waiters.append(Waiter(pid, other.name, WaitKind.POLLING, wait.name))
    return list(dict.fromkeys(waiters))


def _asked_about(history: list[CallEvent], child: Process) -> bool:
    """Whether these calls include a wait for the child.

    Ruby, among others, asks with WNOHANG and then sleeps until SIGCHLD.
    """
    calls = (each.call for each in history[-_RECENT_CALLS:])
    return any(call.name == "wait4" and call.arguments[0] == own_id(child.folder) for call in calls)


def _relatives(pid: int, parent: int) -> list[int]:
    children = children_by_parent()
    parents = {child: each for each, brood in children.items() for child in brood}
    ancestors = [parent]
    while ancestors[-1] in parents and len(ancestors) < _MAX_RELATIVES:
        ancestors.append(parents[ancestors[-1]])
    # The children of init have nothing to do with each other.
    siblings = children.get(parent, []) if parent > 1 else []
    return [
        each
        for each in (*ancestors, *siblings[:_MAX_RELATIVES])
        if each not in (0, pid, os.getpid())
    ]


def _waits_for_child(wait: Wait, child: Process) -> bool:
    first, second = map(signed, wait.arguments[:2])
    if wait.name == "wait4":
        return first <= 0 or first == own_id(child.folder)
    if wait.name == "waitid":
        return first != _P_PID or second == own_id(child.folder)
    return wait.name in ("vfork", "clone3") or (wait.name == "clone" and bool(first & _CLONE_VFORK))


def _pipes_of(process: Process, numbers: list[int] | None = None) -> set[tuple[str, bool]]:
    """Each pipe, and whether this is its writing end."""
    pipes, folder = set(), process.folder / "fd"
    for link in folder.iterdir() if numbers is None else (folder / str(each) for each in numbers):
        with contextlib.suppress(OSError):
            if (name := str(link.readlink())).startswith("pipe:"):
                pipes.add((name, bool(link.lstat().st_mode & 0o200)))
    return pipes


def _awaited_pipes(process: Process, wait: Wait) -> set[tuple[str, bool]]:
    """The ends whose holders this call waits for."""
    return {
        (name, not writes) for name, writes in _pipes_of(process, list(_awaited(process, wait)))
    }


def _awaited(process: Process, wait: Wait) -> Iterator[int]:
    first, second = wait.arguments[:2]
    if wait.name in _TRANSFERS:
        yield first
    elif wait.name in ("poll", "ppoll") and first:
        requests = process.read(first, ctypes.sizeof(PollRequest) * min(second, _MAX_WATCHED))
        yield from (each.fd for each in array_in(PollRequest, requests))
    elif wait.name in ("select", "pselect6") and second:
        yield from descriptors_in(process.read(second, (min(first, _MAX_WATCHED) + 7) // 8))
    elif wait.name.startswith("epoll_"):
        info = read_text(process.folder / f"fdinfo/{first}")
        yield from map(int, re.findall(r"tfd:\s*(\d+)", info)[:_MAX_WATCHED])

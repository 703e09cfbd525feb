"""From the pids and names that a user types to live processes."""

import contextlib
import difflib
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tracer.errors import MemtraceError
from tracer.process.proc.cgroups import members_of
from tracer.process.proc.process import Process, Stat, all_pids, descendants, read_status

_KERNEL_NAME_BYTES = 15
# For each interpreter: the options that replace a script by code, and those that take a value.
_INTERPRETERS = {
    r"python|pypy": ({"-c"}, {"-W", "-X"}),
    r"perl": ({"-e", "-E"}, {"-I"}),
    r"ruby|node|nodejs|lua": ({"-e"}, {"-I", "-r", "-l", "--require"}),
    r"php": ({"-r"}, {"-c", "-d"}),
    r"java": (set(), {"-cp", "-classpath"}),
    r"(ba|da|z|k|tcl)?sh": ({"-c"}, {"-o"}),
}


def find_by_pid(pid: int) -> Process:
    """A thread's id means its process."""
    try:
        folder = Path(f"/proc/{pid}")
        stat = Stat.read(folder)
        if stat.is_kernel_thread:
            raise _kernel_thread(f"{stat.name} ({pid})")
        process = Process(int(read_status(folder)["Tgid"]))
    except FileNotFoundError, ProcessLookupError:
        raise MemtraceError(
            f"There is no process {pid}.", "Look its pid up with `ps -e`, or use -n NAME."
        ) from None
    if process.has_exited:
        raise MemtraceError(
            f"{process} has exited, and only waits for its parent to notice.",
            "Pick a running process, or launch one with `-- COMMAND`.",
        )
    if process.pid == os.getpid():
        raise MemtraceError("memtrace cannot trace itself.", "Give the pid of another process.")
    return process


def find_by_name(patterns: Sequence[str], pids: Iterable[int]) -> list[Process]:
    return [
        process
        for process, names in _named_processes(pids)
        if any(matches(pattern, names) for pattern in patterns)
    ]


def require_by_name(patterns: Sequence[str]) -> list[Process]:
    """Finds processes as find_by_name does, and fails unless every pattern matches."""
    found = []
    for pattern in patterns:
        matched = find_by_name([pattern], all_pids())
        if not matched:
            raise _no_match(pattern)
        found += matched
    return found


def find_in_cgroups(cgroups: Iterable[Path], known: Container[int] = ()) -> list[Process]:
    """Leaves out memtrace and its helpers, which a service's own shell may have started."""
    pids = {pid for each in cgroups for pid in members_of(each) if pid not in known}
    if os.getpid() in pids:
        pids -= {pid for pid, _, _ in descendants(os.getpid())}
    return [process for process, _ in _named_processes(sorted(pids)) if not process.has_exited]


def require_in_cgroups(cgroups: Sequence[Path]) -> list[Process]:
    for each in cgroups:
        if not find_in_cgroups([each]):
            raise MemtraceError(
                f"The cgroup {each} has no process.", "Start its service, and try again."
            )
    return find_in_cgroups(cgroups)


def family_of(processes: Iterable[Process]) -> Iterator[Process]:
    """Yields their living descendants. memtrace may be one, and is left out with its own."""
    pending, seen = list(processes), {os.getpid()}
    while pending:
        with contextlib.suppress(OSError):
            for pid in set(pending.pop().children()) - seen:
                seen.add(pid)
                with contextlib.suppress(OSError):
                    if not (child := Process(pid)).has_exited:
                        pending.append(child)
                        yield child


def matches(pattern: str, names: Sequence[str]) -> bool:
    """Whether a pattern matches one of a process's names.

    `names` starts with the kernel's name, which may be the cut-off start of the real one.
    """
    if any(fnmatchcase(name, pattern) for name in names):
        return True
    kernel_name, *others = names
    return (
        len(os.fsencode(kernel_name)) == _KERNEL_NAME_BYTES
        and pattern.startswith(kernel_name)
        and not any(name.startswith(kernel_name) for name in others)
    )


def script_name(executable: str, arguments: Sequence[str]) -> str | None:
    for interpreter, (inline_code, takes_value) in _INTERPRETERS.items():
        if re.fullmatch(rf"({interpreter})[\d.]*", executable):
            words = iter(arguments[1:])
            for word in words:
                if word in inline_code:
                    return None
                if word in takes_value:
                    next(words, None)
                elif not word.startswith("-"):
                    return Path(word).name
    return None


def _named_processes(pids: Iterable[int]) -> Iterator[tuple[Process, list[str]]]:
    for pid in pids:
        with contextlib.suppress(OSError):
            stat = Stat.read(Path(f"/proc/{pid}"))
            if stat.is_kernel_thread or pid == os.getpid():
                continue
            process = Process(pid)
            arguments, names = process.arguments(), [stat.name]
            # Only root may see the executable of another user's process.
            with contextlib.suppress(PermissionError):
                names.append(process.executable().name)
            script = script_name(names[-1], arguments)
            yield process, [*names, script] if script else names


def _no_match(pattern: str) -> MemtraceError:
    for pid in all_pids():
        with contextlib.suppress(OSError):
            stat = Stat.read(Path(f"/proc/{pid}"))
            if stat.is_kernel_thread and fnmatchcase(stat.name, pattern):
                return _kernel_thread(f"{stat.name} ({pid})")
    names = sorted({name for _, known in _named_processes(all_pids()) for name in known})
    word = pattern.strip("*").lower()
    near = [name for name in names if word and word in name.lower()]
    near += difflib.get_close_matches(word, names, n=5)
    advice = f"Near names: {', '.join(list(dict.fromkeys(near))[:5])}. " if near else ""
    return MemtraceError(
        f"No process is named {pattern}.", f"{advice}Add --wait to wait until it starts."
    )


def _kernel_thread(label: str) -> MemtraceError:
    return MemtraceError(
        f"{label} is a kernel thread, and has no program to trace.",
        "Pick a user process. For the kernel's own memory, use `slabtop`.",
    )

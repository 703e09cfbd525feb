"""The processes of a cgroup, such as a container's or a systemd unit's."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from tracer.errors import MemtraceError
from tracer.process.proc.process import read_text

_MEMBERS = "cgroup.procs"
_UNIT_TYPES = (".service", ".scope", ".slice", ".socket", ".mount", ".swap")


def find_cgroup(path: str) -> Path:
    """Takes a folder, or a path as /proc/PID/cgroup shows it."""
    inside = (root / path.lstrip("/") for root in _hierarchies())
    for folder in (Path(path), *inside) if path else ():
        with contextlib.suppress(OSError):
            if (folder / _MEMBERS).is_file():
                return folder
    raise MemtraceError(
        f"There is no cgroup {path!r}.",
        "Give a folder under /sys/fs/cgroup, or the path that `cat /proc/PID/cgroup` shows.",
    )


def find_unit(name: str) -> Path:
    """systemd names a unit's cgroup after it. The host's own lie nearer the top than any other."""
    unit = name if name.endswith(_UNIT_TYPES) else f"{name}.service"
    # It puts an underscore before a name that could be taken for one of the kernel's files.
    names = (unit, f"_{unit}")
    for root in _hierarchies():
        if found := [folder for folder, _, _ in root.walk() if folder.name in names]:
            return min(found, key=lambda each: (len(each.parts), each))
    raise MemtraceError(
        f"No unit named {unit} is running.",
        "`systemctl list-units --state=running` lists those that are.",
    )


def members_of(cgroup: Path) -> set[int]:
    """Returns the pids in it and below it. A unit's cgroup is gone while it restarts."""
    pids: set[int] = set()
    for folder, _, _ in cgroup.walk():
        with contextlib.suppress(OSError):
            pids.update(map(int, re.findall(r"\d+", read_text(folder / _MEMBERS))))
    # A process outside memtrace's PID namespace is listed as 0.
    return pids - {0}


def _hierarchies() -> Iterator[Path]:
    """Yields the unified hierarchy, then systemd's and the memory controller's of version 1."""
    mounts = [line.split() for line in read_text(Path("/proc/self/mounts")).splitlines()]
    for wanted in ("cgroup2", "name=systemd", "memory"):
        for _, point, kind, options, *_ in mounts:
            if wanted == kind or (kind == "cgroup" and wanted in options.split(",")):
                yield Path(point)

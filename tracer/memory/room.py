"""How large a scan may grow. A host that it ran out of memory could kill the target."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# For the chunks, and as much again for the pointers.
_SHARE_OF_AVAILABLE = 0.25


def room_for(most: int, bytes_each: int) -> int:
    (available,) = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    spare = min(int(available) * 1024, *_spare_in_cgroups(), 2**63)
    return min(most, int(spare * _SHARE_OF_AVAILABLE / bytes_each))


def _spare_in_cgroups() -> Iterator[int]:
    """In a container, memtrace may share a limit with its target. Cached files can make way."""
    for own in re.findall(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
        for folder in (Path("/sys/fs/cgroup", each) for each in (own, *Path(own).parents)):
            with contextlib.suppress(OSError, ValueError):
                limit, used = (
                    int((folder / f"memory.{n}").read_text()) for n in ("max", "current")
                )
                cached = re.findall(r"active_file (\d+)", (folder / "memory.stat").read_text())
                yield max(0, limit - used + sum(map(int, cached)))

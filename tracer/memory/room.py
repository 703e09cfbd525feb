"""How large a scan may grow. A host that it ran out of memory could kill the target."""

import re
from pathlib import Path

# For the chunks, and as much again for the pointers.
_SHARE_OF_AVAILABLE = 0.25


def room_for(most: int, bytes_each: int) -> int:
    (available,) = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    return min(most, int(int(available) * 1024 * _SHARE_OF_AVAILABLE / bytes_each))

"""How much memory a process takes, as the kernel counts it."""

import os
import re

from tracer.capture.model.heap import Resident
from tracer.process.proc.process import Process

_SIZES = re.compile(
    rb"\nVmSize:\s*(\d+).*?"
    rb"\nRssAnon:\s*(\d+) kB\nRssFile:\s*(\d+) kB\nRssShmem:\s*(\d+).*?VmSwap:\s*(\d+)",
    re.DOTALL,
)
_MAX_STATUS_BYTES = 2**16


class ResidentReader:
    """Keeps /proc/PID/status open: that is cheaper, and is safe from a reused pid."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._status = (process.folder / "status").open("rb", buffering=0)

    def __del__(self) -> None:
        if hasattr(self, "_status"):
            self._status.close()

    def read(self) -> Resident:
        found = _SIZES.search(os.pread(self._status.fileno(), _MAX_STATUS_BYTES, 0))
        # A main thread that has exited shows no memory.
        found = found or _SIZES.search((self._process.live_folder() / "status").read_bytes())
        if not found:
            raise ProcessLookupError(f"process {self._process.pid} is exiting")
        mapped, anonymous, file, shared, swap = (int(each) * 1024 for each in found.groups())
        return Resident(anonymous, file, shared, swap, mapped)

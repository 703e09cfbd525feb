"""How much memory a process takes, as the kernel counts it."""

from tracer.capture.heap import Resident
from tracer.target.process import Process, read_status


def read_resident(process: Process) -> Resident:
    status = read_status(process.live_folder())
    if "RssAnon" not in status:
        raise ProcessLookupError(f"process {process.pid} is exiting")
    keys = ("RssAnon", "RssFile", "RssShmem", "VmSwap")
    return Resident(*(int(status.get(key, "0").split()[0]) * 1024 for key in keys))

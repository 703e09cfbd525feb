"""An investigation's loaded programs: their settings, their events and their queries."""

import ctypes
import math
import mmap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tracer.abi import path_of, struct
from tracer.capture.model.processes import Ending
from tracer.capture.model.run import Dropped
from tracer.kernel.programs import Programs
from tracer.kernel.ring import Ring
from tracer.process.proc.process import Process

_SHARED_FILES = ("core/queries.c", "core/processes.c", "core/calibrate.c", "stacks/defer.c")
_FIRST = ctypes.c_uint32(0)


class KernelChannel:
    """The one way between an investigation and its BPF programs."""

    def __init__(self, files: Sequence[str]) -> None:
        self.programs = Programs([*_SHARED_FILES, *files])
        self.maps = self.programs.maps
        self._settings = struct.settings.from_buffer(
            self.maps["settings_map"].memory(0, mmap.PAGESIZE)
        )
        self._counters = struct.counters.from_buffer(
            self.maps["counters_map"].memory(0, mmap.PAGESIZE)
        )
        # What the kernel recorded, and Python could not keep.
        self._dropped_here = Dropped()
        self.is_recording = self.has_recorded = False
        self.programs.run("query_self")
        self._ring = Ring(self.maps["events"])
        self.ready_fd = self._ring.ready_fd
        self._handlers: dict[int, Callable[[bytes], None]] = {}

    def close(self) -> None:
        self._ring.close()
        self.programs.close()

    def on(self, event_type: int, handler: Callable[[bytes], None]) -> None:
        self._handlers[event_type] = handler

    def dispatch(self, seconds: float = math.inf) -> None:
        """Hands the events so far to their handlers, or as many as there is time for."""
        for record in self._ring.take(time.monotonic() + seconds):
            if handler := self._handlers.get(record[0]):
                handler(record)

    def configure(self, **settings: int) -> None:
        """Sets members of the programs' struct settings."""
        for name, value in settings.items():
            getattr(struct.settings, name).__set__(self._settings, value)

    def set_recording(self, is_recording: bool) -> None:
        self.is_recording = is_recording
        self.has_recorded |= is_recording
        self.configure(is_recording=is_recording)

    def count_dropped(self, *, allocations: int = 0, events: int = 0) -> None:
        """Counts what Python has to leave out, which the report adds to the kernel's drops."""
        self._dropped_here += Dropped(allocations, 0, events)

    def dropped(self) -> Dropped:
        counters = self._counters
        events = counters.dropped_events + self.programs.skipped_runs()
        return self._dropped_here + Dropped(
            counters.dropped_allocations, counters.dropped_stacks, events
        )

    @property
    def untraced_children(self) -> int:
        return int(self._counters.untraced_children)

    def describe(self, folder: Path, address: int = 0) -> Any:
        """The struct answer about a task in /proc, and its mapping at `address`."""
        if not self.programs.query("query_task", folder, address):
            raise ProcessLookupError(folder)
        return self.maps["answers"].get(_FIRST, struct.answer)

    def identify(self, file: int) -> Any:
        """The struct mapping of an open file. On an overlay or btrfs, stat tells another inode."""
        # A private view can be asked for its address. No page of it is ever touched.
        with mmap.mmap(file, 1, access=mmap.ACCESS_COPY) as view:
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return self.describe(Path("/proc/self"), address).mapping

    def path(self, dentry: int, mount: int) -> str:
        self.programs.run("query_path", dentry, mount)
        return path_of(self.maps["answers"].get(_FIRST, struct.answer).path)

    def traced(self, process: Process) -> Any:
        """Its struct process, or None if the programs do not trace it."""
        key = ctypes.c_uint32(self.describe(process.live_folder()).global_pid)
        return self.maps["processes"].get(key, struct.process)

    def ending_of(self, pid: int) -> Ending | None:
        found = self._ending(pid)
        return found and Ending.of(found.wait_status, is_oom_victim=bool(found.is_oom_victim))

    def exit_time(self, pid: int) -> int:
        """Returns when a traced process ended, in nanoseconds on the kernel's clock, or else 0."""
        found = self._ending(pid)
        return int(found.time) if found else 0

    def add_process(self, process: Process, **fields: Any) -> Any:
        """Has the programs trace it. Returns the struct answer about one of its live threads."""
        task = self.describe(process.live_folder())
        entry = struct.process(
            mm_id=task.mm_id, pid=process.pid, probed_tid=task.global_tid, **fields
        )
        key = ctypes.c_uint32(task.global_pid)
        self.maps["endings"].delete(ctypes.c_uint32(process.pid))
        self.maps["processes"].set(key, entry)
        # Had it ended just before, nothing would remove the entry before its pid is reused.
        if process.has_exited:
            self.maps["processes"].delete(key)
            raise ProcessLookupError(process.pid)
        return task

    def _ending(self, pid: int) -> Any:
        """The struct ending of a traced process, or None while it runs."""
        return self.maps["endings"].get(ctypes.c_uint32(pid), struct.ending)

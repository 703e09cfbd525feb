"""An investigation's loaded programs, with the events they send and the questions they answer."""

import ctypes
import math
import mmap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tracer.abi import path_of, struct
from tracer.capture.run import Dropped
from tracer.capture.signals import describe_ending
from tracer.kernel.programs import Programs
from tracer.kernel.ring import Ring
from tracer.target.process import Process

_SHARED_FILES = (
    *("events.c", "mappings.c", "paths.c", "unwind.c", "defer.c"),
    *("questions.c", "processes.c", "calibrate.c"),
)
_FIRST = ctypes.c_uint32(0)


class Kernel:
    def __init__(self, files: Sequence[str]) -> None:
        self.programs = Programs([*_SHARED_FILES, *files])
        self.maps = self.programs.maps
        self.control = struct.control.from_buffer(self.maps["control"].memory(0, mmap.PAGESIZE))
        self.programs.run("ask_self")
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

    def dropped(self) -> Dropped:
        events = self.control.dropped_events + self.programs.skipped_runs()
        return Dropped(self.control.dropped_allocations, self.control.dropped_stacks, events)

    def describe(self, folder: Path, address: int = 0) -> Any:
        """The struct answer about a task in /proc, and its mapping at `address`."""
        if not self.programs.ask("ask_task", folder, address):
            raise ProcessLookupError(folder)
        return self.maps["answers"].get(_FIRST, struct.answer)

    def identify(self, file: int) -> Any:
        """The struct mapping of an open file. On an overlay or btrfs, stat tells another inode."""
        # A private view can be asked for its address. No page of it is ever touched.
        with mmap.mmap(file, 1, access=mmap.ACCESS_COPY) as view:
            address = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return self.describe(Path("/proc/self"), address).mapping

    def path(self, dentry: int, mount: int) -> str:
        self.programs.run("ask_path", dentry, mount)
        return path_of(self.maps["answers"].get(_FIRST, struct.answer).path)

    def traced(self, process: Process) -> Any:
        """Its struct process, or None if the programs do not trace it."""
        key = ctypes.c_uint32(self.describe(process.live_folder()).global_pid)
        return self.maps["processes"].get(key, struct.process)

    def ending(self, pid: int) -> Any:
        """The struct ending of a traced process, or None while it runs."""
        return self.maps["endings"].get(ctypes.c_uint32(pid), struct.ending)

    def describe_ending(self, pid: int) -> str | None:
        found = self.ending(pid)
        return found and describe_ending(found.wait_status, is_oom_victim=found.is_oom_victim)

    def add_process(self, process: Process, **fields: Any) -> Any:
        """Has the programs trace it. Returns the struct answer about one of its live threads."""
        task = self.describe(process.live_folder())
        entry = struct.process(image=task.image, pid=process.pid, anchor=task.global_tid, **fields)
        key = ctypes.c_uint32(task.global_pid)
        self.maps["endings"].delete(ctypes.c_uint32(process.pid))
        self.maps["processes"].set(key, entry)
        # Had it ended just before, nothing would remove the entry before its pid is reused.
        if process.has_exited:
            self.maps["processes"].delete(key)
            raise ProcessLookupError(process.pid)
        return task

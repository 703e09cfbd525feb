"""What the commands that record system calls share: the recorder, and the tree of processes."""

import contextlib
import ctypes
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tracer.abi import struct
from tracer.calls.plans import build_plans, choose_calls
from tracer.capture.children import Birth
from tracer.capture.run import Run
from tracer.kernel.maps import Records
from tracer.kernel.tracing import Kernel
from tracer.session.investigation import Investigation
from tracer.stacks.collector import StackCollector
from tracer.target.loader import require_64_bit
from tracer.target.process import Process, Stat, descendants

_FILES = ("known_stacks.c", "call_data.c", "recorder.c", "family.c")
_POLL_SECONDS = 0.1
_CENSUS_SECONDS = 0.2


class Recording(Investigation):
    """A subclass supplies the BPF files that say what becomes of a recorded call."""

    def __init__(
        self,
        files: Sequence[str],
        *,
        follow: bool,
        chosen: Collection[str] | None = None,
        payloads: bool = False,
    ) -> None:
        super().__init__()
        self.kernel = kernel = Kernel([*_FILES, *files])
        self.stacks = StackCollector(kernel)
        self.ready_fds = [kernel.ready_fd]
        self._census: tuple[float, Records] | None = None
        kernel.control.follow = follow
        plans = build_plans(choose_calls(()) if chosen is None else chosen, payloads=payloads)
        with kernel.maps["plans"].memory(0, len(plans)) as memory:
            memory[:] = plans
        for event in ("fork", "exec", "exit"):
            kernel.programs.attach_tracepoint(f"sched_process_{event}", f"on_{event}")

    def add(self, process: Process) -> None:
        require_64_bit(process)
        self.stacks.modules.load_process(process)
        if not self.kernel.traced(process):
            self.kernel.add_process(process, lineage=struct.lineage(process.pid, has_execed=True))
        if self.kernel.control.follow:
            self._add_descendants(process)

    def is_descendant(self, process: Process) -> bool:
        with contextlib.suppress(OSError):
            entry = self.kernel.traced(process)
            return bool(entry and entry.lineage.generation)
        # It has exited. That is no news if its parent is traced.
        return bool(self.kernel.control.follow and len(self.members()))

    def start(self) -> str:
        """Every process on the host pays for the last two tracepoints, so they come last."""
        self.kernel.programs.attach_tracepoint("signal_deliver", "on_signal")
        self.kernel.programs.attach_tracepoint("sys_exit", "on_call_return")
        self.kernel.programs.attach_tracepoint("sys_enter", "on_call_entry")
        self.kernel.control.recording = True
        return "the system calls"

    def poll(self, elapsed: float) -> None:
        self.kernel.dispatch(_POLL_SECONDS)

    def ending_of(self, process: Process) -> str | None:
        return self.kernel.describe_ending(process.pid)

    def has_descendants(self) -> bool:
        return len(self.members()) > 0

    def stop(self) -> None:
        self.kernel.control.recording = False
        self.kernel.programs.detach()
        self.kernel.dispatch()

    def close(self) -> None:
        self.kernel.close()

    def members(self) -> Records:
        """A struct process for each traced process, as of a moment ago."""
        if not self._census or time.monotonic() > self._census[0] + _CENSUS_SECONDS:
            _, entries = self.kernel.maps["processes"].read_all(ctypes.c_uint32, struct.process)
            self._census = time.monotonic(), entries
        return self._census[1]

    def family(self, root: int) -> Any:
        """The struct family of a target."""
        return (
            self.kernel.maps["families"].get(ctypes.c_uint32(root), struct.family)
            or struct.family()
        )

    def birth_of(self, lineage: Any, now: int) -> Birth:
        """Takes a struct lineage."""
        place = (lineage.root, lineage.generation, lineage.ordinal, bool(lineage.has_execed))
        if not lineage.fork_time:
            return Birth(*place)
        (stack,) = self.stacks.named([self.stacks.raw(lineage.fork_stack)])
        return Birth(*place, stack, lineage.parent_threads, (now - lineage.fork_time) / 1e9)

    def finished_run(self, run: Run) -> Run:
        notes = (*run.notes, *self.stacks.modules.notes())
        return replace(run, dropped=self.kernel.dropped(), notes=notes)

    def _add_descendants(self, root: Process) -> None:
        """From now on the kernel follows forks. This repeats until it has missed none."""
        found = True
        while found:
            found = False
            for pid, parent, generation in descendants(root.pid):
                with contextlib.suppress(OSError):
                    found |= self._adopt(Process(pid), root.pid, parent, generation)

    def _adopt(self, process: Process, root: int, parent: int, generation: int) -> bool:
        if self.kernel.traced(process):
            return False
        family = self.family(root)
        family.descendants += 1
        family.children += generation == 1
        ordinal = family.children if generation == 1 else family.descendants
        has_execed = Stat.read(process.folder).has_execed
        self.kernel.add_process(
            process, lineage=struct.lineage(root, parent, generation, ordinal, has_execed)
        )
        self.kernel.maps["families"].set(ctypes.c_uint32(root), family)
        return True

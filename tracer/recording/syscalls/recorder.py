"""The system call recorder's programs, and the tree of processes that they follow."""

import contextlib
import ctypes
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tracer.abi import struct
from tracer.arrays import Records
from tracer.capture.model.children import Ancestry
from tracer.capture.model.run import Run
from tracer.process.proc.loader import require_64_bit
from tracer.process.proc.process import Process, Stat, descendants
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.collector import StackCollector
from tracer.recording.syscalls.plans import build_plans, choose_calls

_MEMBERS_SECONDS = 0.2


class SyscallRecorder:
    """Records the system calls of some processes. `files` say what becomes of each call."""

    def __init__(
        self,
        files: Sequence[str],
        *,
        follow: bool,
        chosen: Collection[str] | None = None,
        payloads: bool = False,
    ) -> None:
        self.kernel = kernel = KernelChannel(files)
        self.stacks = StackCollector(kernel)
        self._members: tuple[float, Records] | None = None
        self._follows = follow
        kernel.configure(follows_forks=follow)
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
        if self._follows:
            self._add_descendants(process)

    def is_descendant(self, process: Process) -> bool:
        with contextlib.suppress(OSError):
            entry = self.kernel.traced(process)
            return bool(entry and entry.lineage.generation)
        # It has exited. That is no news if its parent is traced.
        return bool(self._follows and len(self.members()))

    def start(self) -> None:
        """Attaches the recorder.

        Every process on the host pays for the last two tracepoints, so they come last.
        """
        self.kernel.programs.attach_tracepoint("signal_deliver", "on_signal")
        self.kernel.programs.attach_tracepoint("sys_exit", "on_call_return")
        self.kernel.programs.attach_tracepoint("sys_enter", "on_call_entry")
        self.kernel.set_recording(True)

    def stop(self) -> None:
        self.kernel.set_recording(False)
        self.kernel.programs.detach()
        self.kernel.dispatch()

    def members(self) -> Records:
        """A struct process for each traced process, as of a moment ago."""
        if not self._members or time.monotonic() > self._members[0] + _MEMBERS_SECONDS:
            _, entries = self.kernel.maps["processes"].read_all(ctypes.c_uint32, struct.process)
            self._members = time.monotonic(), entries
        return self._members[1]

    def family(self, root: int) -> Any:
        """The struct family of a target."""
        return (
            self.kernel.maps["families"].get(ctypes.c_uint32(root), struct.family)
            or struct.family()
        )

    def ancestry_of(self, lineage: Any, now: int) -> Ancestry:
        """Takes a struct lineage."""
        place = (lineage.root, lineage.generation, lineage.ordinal, bool(lineage.has_execed))
        if not lineage.fork_time:
            return Ancestry(*place)
        (stack,) = self.stacks.named([self.stacks.raw(lineage.fork_stack)])
        return Ancestry(*place, stack, lineage.parent_threads, (now - lineage.fork_time) / 1e9)

    def finished_run(self, run: Run) -> Run:
        notes = (*run.notes, *self.stacks.modules.notes())
        return replace(run, dropped=self.kernel.dropped(), notes=notes)

    def _add_descendants(self, root: Process) -> None:
        """Adds a target's existing descendants.

        From now on the kernel follows forks. This repeats until it has missed none.
        """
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

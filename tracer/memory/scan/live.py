"""The image of a live process, with each thread's registers, whether it is stopped or asleep."""

import contextlib
from collections.abc import Iterable
from typing import Protocol

from tracer.arch.cpu import Registers
from tracer.capture.model.caveats import Caveat
from tracer.process.image.image import ProcessImage, ThreadState
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process, read_status
from tracer.process.ptrace.blocking_calls import is_mid_transfer
from tracer.process.ptrace.thread import HeldThread
from tracer.recording.channel import KernelChannel


def stopped_thread(thread: HeldThread) -> ThreadState:
    return ThreadState.of(thread.tid, thread.registers, thread.vectors)


class ThreadReader(Protocol):
    """A way to learn the registers of a live process's threads."""

    # The threads whose registers it could not read.
    unread: set[Caveat]
    longest_pause: float

    def state(self, tid: int) -> ThreadState:
        """Returns them as the thread last entered the kernel. Raises OSError if it has ended."""

    def may_stop(self, tid: int) -> bool:
        """Whether the supervisor knows enough to see its system call through."""


class KernelThreads:
    """Reads registers with BPF, which wakes no thread."""

    def __init__(self, kernel: KernelChannel, process: Process) -> None:
        self._kernel = kernel
        self._process = process
        self.unread: set[Caveat] = set()
        self.longest_pause = 0.0

    def state(self, tid: int) -> ThreadState:
        task = self._kernel.describe(self._process.folder / f"task/{tid}")
        registers = Registers.from_buffer_copy(task.registers)
        registers.thread_pointer = task.thread_pointer
        return ThreadState.of(tid, registers)

    def may_stop(self, tid: int) -> bool:
        return True


class ThreadWatch:
    """Notes which threads are asleep, so that they need not be stopped if they stay so."""

    def __init__(self, reader: ThreadReader, process: Process) -> None:
        self._reader = reader
        self._process = process
        self._in_disk_sleep: set[int] = set()
        self._before = self._switches()
        # As each last entered the kernel, which for a running one is a moment ago.
        self.roots: dict[int, ThreadState] = {}
        for tid in self._before:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                self.roots[tid] = reader.state(tid)
        # One that sleeps in a page fault may have a pointer in a vector register.
        self.running = {
            tid for tid, each in self.roots.items() if not (self._before[tid] and each.is_in_call)
        }

    def stoppable(self, tids: Iterable[int]) -> set[int]:
        """Leaves out the threads that a stop would wait for, or would wake in mid-transfer."""
        return {
            tid
            for tid in self.roots.keys() & tids
            if tid in self.running or not (tid in self._in_disk_sleep or is_mid_transfer(tid))
            if self._reader.may_stop(tid)
        }

    def have_run(self) -> set[int]:
        """The threads that may have run since, new and ended ones too."""
        now = self._switches()
        tids = self._before.keys() | now.keys()
        changed = (tid for tid in tids if not now.get(tid) or now[tid] != self._before.get(tid))
        return self.running.union(changed)

    def with_stopped(self, stopped: Iterable[HeldThread]) -> list[ThreadState]:
        return list((self.roots | {each.tid: stopped_thread(each) for each in stopped}).values())

    def _switches(self) -> dict[int, tuple[str, str] | None]:
        """How often each thread has left a CPU, or None if it is running."""
        counts: dict[int, tuple[str, str] | None] = {}
        for tid in self._process.threads():
            with contextlib.suppress(OSError):
                status = read_status(self._process.folder / f"task/{tid}")
                switches = (status["voluntary_ctxt_switches"], status["nonvoluntary_ctxt_switches"])
                if (state := status["State"][0]) not in "ZX":
                    counts[tid] = switches if state in "SDTt" else None
                if state == "D":
                    self._in_disk_sleep.add(tid)
        return counts


def live_image(kernel: KernelChannel, process: Process) -> ProcessImage:
    """Returns a view of a process that may go on changing. No thread is stopped."""
    mappings = read_mappings(process)
    threads = list(ThreadWatch(KernelThreads(kernel, process), process).roots.values())
    memory = LiveMemory(process, touched_pages(process, mappings))
    return ProcessImage(mappings, memory, threads, loaded_objects(process))

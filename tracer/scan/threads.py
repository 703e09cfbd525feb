"""A thread's registers, as roots: from a stopped thread, or from one that is asleep."""

import contextlib
import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tracer.kernel.tracing import Kernel
from tracer.supervisor.blocking_calls import is_mid_transfer
from tracer.supervisor.thread import HeldThread
from tracer.target.memory import Words
from tracer.target.process import Process, read_status
from tracer.target.x86_64 import LIVE_IN_SYSTEM_CALL, REGISTERS, Registers

_NO_SYSTEM_CALL = 2**63


@dataclass(frozen=True)
class ThreadRoots:
    tid: int
    sp: int
    thread_pointer: int
    values: Words
    is_in_call: bool

    @classmethod
    def of(cls, tid: int, registers: Registers, vectors: bytes = b"") -> "ThreadRoots":
        is_in_call = registers.orig_rax < _NO_SYSTEM_CALL
        names = LIVE_IN_SYSTEM_CALL if is_in_call else REGISTERS
        values = np.array([getattr(registers, name) for name in names], np.uint64)
        wide = np.frombuffer(vectors, np.uint64, len(vectors) // 8)
        return cls(
            tid, registers.rsp, registers.fs_base, np.concatenate((values, wide)), is_in_call
        )


def stopped_thread(thread: HeldThread) -> ThreadRoots:
    return ThreadRoots.of(thread.tid, thread.registers, thread.vectors)


class ThreadWatch:
    """Notes which threads are asleep, so that they need not be stopped if they stay so."""

    def __init__(self, kernel: Kernel, process: Process) -> None:
        self._process = process
        self._in_disk_sleep: set[int] = set()
        self._before = self._switches()
        # As each last entered the kernel, which for a running one is a moment ago.
        self.roots: dict[int, ThreadRoots] = {}
        for tid in self._before:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                task = kernel.describe(process.folder / f"task/{tid}")
                saved = bytes(task.registers).ljust(ctypes.sizeof(Registers), b"\0")
                registers = Registers.from_buffer_copy(saved)
                registers.fs_base = task.thread_pointer
                self.roots[tid] = ThreadRoots.of(tid, registers)
        # One that sleeps in a page fault may have a pointer in a vector register.
        self.running = {
            tid for tid, each in self.roots.items() if not (self._before[tid] and each.is_in_call)
        }

    def stoppable(self, tids: Iterable[int]) -> set[int]:
        """Without those that a stop would have to wait for, or would wake in mid-transfer."""
        return {
            tid
            for tid in self.roots.keys() & tids
            if tid in self.running or not (tid in self._in_disk_sleep or is_mid_transfer(tid))
        }

    def have_run(self) -> set[int]:
        """The threads that may have run since, new and ended ones too."""
        now = self._switches()
        tids = self._before.keys() | now.keys()
        changed = (tid for tid in tids if not now.get(tid) or now[tid] != self._before.get(tid))
        return self.running.union(changed)

    def with_stopped(self, stopped: Iterable[HeldThread]) -> list[ThreadRoots]:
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

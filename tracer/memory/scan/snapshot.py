"""A consistent copy of some pages and of the registers, in a pause of under 10 ms."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracer.arrays import Words
from tracer.memory.scan.held_roots import HeldRoots
from tracer.memory.scan.live import ThreadReader, ThreadWatch
from tracer.process.image.image import ThreadState
from tracer.process.image.memory import PAGE_WORDS, CopiedMemory
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.process import Process, Stat
from tracer.process.ptrace.session import TooSlow
from tracer.process.ptrace.supervisor import PtraceSupervisor

# What is left of 10 ms is for letting the threads go.
PAUSE_SECONDS = 0.007
_QUEUE_SECONDS = 0.001
MAX_PAGES = 4096
# The kernel may finish a read before it lets the supervisor run, which must end the pause on time.
_PAGES_IN_A_READ = 128
_ATTEMPTS = 10
_MAX_STOPPED_THREADS = 64


@dataclass(frozen=True)
class Snapshot:
    """A copy of some pages, and each thread's registers at that moment."""

    memory: CopiedMemory
    threads: list[ThreadState]


class Snapshotter:
    """It stops only the threads that have been seen to run. The others must sleep through it."""

    def __init__(
        self,
        threads: ThreadReader,
        supervisor: PtraceSupervisor,
        process: Process,
        held: HeldRoots,
        unreadable: set[int],
    ) -> None:
        self._held = held
        self._unreadable = unreadable
        self._threads = threads
        self._supervisor = supervisor
        self._process = process
        self._active: set[int] = set()
        self.longest_pause = 0.0

    def take(self, choose_pages: Callable[[], Words]) -> Snapshot | None:
        """Pauses the process and copies the chosen pages, or returns None if that fails.

        `choose_pages` is asked again, within the pause, if new pages were touched.
        """
        # Written now, so that no page fault of memtrace's own falls into the pause.
        rows = np.full((MAX_PAGES, PAGE_WORDS), 0, np.uint64)
        self._held.read_first()
        for _ in range(_ATTEMPTS):
            watch = ThreadWatch(self._threads, self._process)
            faults, started, pages = self._faults(), time.thread_time(), choose_pages()
            is_slow = time.thread_time() - started > PAUSE_SECONDS
            self._active = watch.stoppable(self._active | watch.running)
            if len(pages) > MAX_PAGES or len(self._active) > _MAX_STOPPED_THREADS:
                return None
            memory = LiveMemory(self._process, pages, unreadable=self._unreadable)
            pause = self._supervisor.paused(self._process, self._active, PAUSE_SECONDS)
            try:
                with pause if self._active else contextlib.nullcontext() as hold:
                    if self._faults() != faults:
                        if is_slow:
                            return None
                        pages = choose_pages()
                    if len(pages) > MAX_PAGES:
                        return None
                    for at in range(0, len(pages), _PAGES_IN_A_READ):
                        batch = pages[at : at + _PAGES_IN_A_READ]
                        memory.read_into(batch, rows[at : at + len(batch)])
                    self._held.read_first(_QUEUE_SECONDS)
            except TooSlow, ProcessLookupError:
                continue
            except PermissionError:
                return None
            finally:
                if self._active:
                    self.longest_pause = max(self.longest_pause, self._supervisor.pause_seconds)
            if not (woken := watch.have_run() - self._active):
                threads = watch.with_stopped(hold.threads if hold else ())
                # The end of a long queue is still there.
                self._held.read_first()
                return Snapshot(CopiedMemory(pages, rows[: len(pages)]), threads)
            self._active |= woken
        return None

    def _faults(self) -> int:
        return Stat.read(self._process.folder).page_faults

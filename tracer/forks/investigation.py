"""Watches the targets' families for children that die, hang or spin."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from tracer.abi import const, struct
from tracer.calls.recorder import Recording
from tracer.capture.children import Family, ForksCapture, Spin
from tracer.capture.run import Run
from tracer.forks.crashes import Crashes, new_crash
from tracer.forks.hangs import HANG_SECONDS, Hang, HangDetector
from tracer.spins.detector import WATCH_FILES, SpinDetector
from tracer.target.process import Process, Stat
from tracer.target.selection import matches
from tracer.units import counted


class ForksInvestigation(Recording):
    def __init__(self, names: Sequence[str], *, payloads: bool = False) -> None:
        super().__init__(WATCH_FILES, follow=True, payloads=payloads)
        self.picks_up_restarts = True
        self._names = names
        self._crashes = Crashes(self)
        self._hangs = HangDetector(self)
        # A worker may well compute for a while before it execs, or instead.
        self._spins = SpinDetector(
            self, self._on_spin, only_before_exec=True, cpu_loop_seconds=HANG_SECONDS
        )
        self.kernel.on(const.EVENT_CRASH, self._on_crash)
        self.kernel.programs.attach_tracepoint("signal_generate", "on_signal_sent")

    def add(self, process: Process) -> None:
        """The kernel picks up a restart at its exec, so that its first forks are seen."""
        super().add(process)
        name = Stat.read(process.folder).name
        if any(matches(pattern, [name]) for pattern in self._names):
            key = ctypes.create_string_buffer(os.fsencode(name), const.TASK_NAME)
            self.kernel.maps["awaited_names"].set(key, ctypes.c_uint8(1))

    def start(self) -> str:
        super().start()
        return "the children"

    def poll(self, elapsed: float) -> None:
        super().poll(elapsed)
        self._spins.poll(elapsed)
        for hang in self._hangs.poll(elapsed):
            with contextlib.suppress(OSError):
                self._on_hang(hang)
        self.has_news = bool(self._crashes.new)

    def status(self) -> str:
        forks = sum(family.descendants for family in self._families())
        return f"{counted(forks, 'fork')}  {len(self._crashes):,} died or stuck"

    def stop(self) -> None:
        self._spins.close()
        super().stop()

    def news(self, run: Run) -> ForksCapture:
        new, self._crashes.new = self._crashes.new, []
        crashes = tuple(map(self._crashes.summary, new))
        return ForksCapture(run, self._families(), crashes, tuple(self._spins.spins))

    def capture(self, run: Run) -> ForksCapture:
        spins = tuple(self._spins.spins)
        return ForksCapture(self.finished_run(run), self._families(), self._crashes.all(), spins)

    def _families(self) -> tuple[Family, ...]:
        roots, counts = self.kernel.maps["families"].read_all(ctypes.c_uint32, struct.family)
        return tuple(
            Family(root, *each) for root, each in zip(roots.tolist(), counts.tolist(), strict=True)
        )

    def _on_crash(self, record: bytes) -> None:
        event = struct.crash_event.from_buffer_copy(record)
        self._crashes.add_death(event, self._spins.histories.take(event.event.tid))

    def _on_hang(self, hang: Hang) -> None:
        birth = self.birth_of(hang.lineage, time.monotonic_ns())
        crash = new_crash("hang", hang.process.name, birth, self.stacks.named([hang.stack])[0])
        history = self._spins.histories.of_sleeping_thread(hang.process, hang.process.pid)
        self._crashes.add_stuck(replace(crash, calls=(hang.call,)), hang.process.pid, history)

    def _on_spin(self, spin: Spin) -> None:
        crash = new_crash("spin", spin.name, spin.birth, spin.stack)
        self._crashes.add_stuck(replace(crash, calls=spin.cycle), spin.pid)

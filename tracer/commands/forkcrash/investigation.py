"""Watches the targets' families for children that die, hang or spin."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from tracer.abi import const, struct
from tracer.capture.model.children import CrashKind, Family, ForksCapture, Spin
from tracer.capture.model.run import Run
from tracer.commands.forkcrash.crashes import Crashes, new_crash
from tracer.commands.forkcrash.hangs import HANG_SECONDS, Hang, HangDetector
from tracer.process.proc.process import Process, Stat
from tracer.process.proc.selection import matches
from tracer.recording.spins.detector import WATCH_FILES, SpinDetector
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.session.recorded import SyscallInvestigation
from tracer.units import counted


class ForksInvestigation(SyscallInvestigation):
    """The `forkcrash` command."""

    picks_up_restarts = True

    def __init__(self, names: Sequence[str], *, payloads: bool = False) -> None:
        super().__init__(SyscallRecorder(WATCH_FILES, follow=True, payloads=payloads))
        self._names = names
        self._crashes = Crashes(self._recorder)
        self._hangs = HangDetector(self._recorder)
        # A worker may well compute for a while before it execs, or instead.
        self._spins = SpinDetector(
            self._recorder, self._on_spin, only_before_exec=True, cpu_loop_seconds=HANG_SECONDS
        )
        self._recorder.kernel.on(const.EVENT_CRASH, self._on_crash)
        self._recorder.kernel.programs.attach_tracepoint("signal_generate", "on_signal_sent")

    def add(self, process: Process) -> None:
        """The kernel picks up a restart at its exec, so that its first forks are seen."""
        super().add(process)
        name = Stat.read(process.folder).name
        if any(matches(pattern, [name]) for pattern in self._names):
            key = ctypes.create_string_buffer(os.fsencode(name), const.TASK_NAME)
            self._recorder.kernel.maps["awaited_names"].set(key, ctypes.c_uint8(1))

    def start(self) -> str:
        super().start()
        return "the children"

    def poll(self, elapsed: float) -> None:
        super().poll(elapsed)
        self._spins.poll(elapsed)
        for hang in self._hangs.poll(elapsed):
            with contextlib.suppress(OSError):
                self._on_hang(hang)

    def has_news(self) -> bool:
        return self._crashes.has_new

    def status(self) -> str:
        forks = sum(family.descendants for family in self._families())
        return f"{counted(forks, 'fork')}  {len(self._crashes):,} died or stuck"

    def stop(self) -> None:
        self._spins.close()
        super().stop()

    def news(self, run: Run) -> ForksCapture:
        crashes = self._crashes.take_new()
        return ForksCapture(run, self._families(), crashes, tuple(self._spins.spins))

    def capture(self, run: Run) -> ForksCapture:
        spins = tuple(self._spins.spins)
        return ForksCapture(
            self._recorder.finished_run(run), self._families(), self._crashes.all(), spins
        )

    def _families(self) -> tuple[Family, ...]:
        roots, counts = self._recorder.kernel.maps["families"].read_all(
            ctypes.c_uint32, struct.family
        )
        return tuple(
            Family(root, *each) for root, each in zip(roots.tolist(), counts.tolist(), strict=True)
        )

    def _on_crash(self, record: bytes) -> None:
        event = struct.crash_event.from_buffer_copy(record)
        self._crashes.add_death(event, self._spins.histories.take(event.event.tid))

    def _on_hang(self, hang: Hang) -> None:
        ancestry = self._recorder.ancestry_of(hang.lineage, time.monotonic_ns())
        crash = new_crash(
            CrashKind.HANG,
            hang.process.name,
            ancestry,
            self._recorder.stacks.named([hang.stack])[0],
        )
        history = self._spins.histories.of_sleeping_thread(hang.process, hang.process.pid)
        self._crashes.add_stuck(replace(crash, calls=(hang.call,)), hang.process.pid, history)

    def _on_spin(self, spin: Spin) -> None:
        crash = new_crash(CrashKind.SPIN, spin.name, spin.ancestry, spin.stack)
        self._crashes.add_stuck(replace(crash, calls=spin.cycle), spin.pid)

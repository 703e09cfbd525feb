"""Watches the traced processes for threads that burn CPU, samples them, and names their loops."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tracer.abi import const, struct
from tracer.calls.faults import fault_of
from tracer.calls.recorder import Recording
from tracer.capture.children import Spin
from tracer.capture.signals import signals_in
from tracer.kernel.programs import PERF_SAMPLE
from tracer.kernel.syscalls import link_perf_event, perf_event_open
from tracer.spins.burners import Burners, is_burning
from tracer.spins.examination import Examination, Loop, is_same_loop, sigterm_fate, typical_stack
from tracer.spins.histories import Histories
from tracer.spins.waiters import find_waiters
from tracer.target.process import Process
from tracer.target.threads import Activity, activity

WATCH_FILES = ("history.c", "faults.c", "watch.c")
EXAMINATION_SECONDS = 0.7

# The software CPU clock, which needs no hardware counters. It runs only while the thread does.
_SOFTWARE_EVENTS, _CPU_CLOCK = 1, 0
_SAMPLE_NANOSECONDS = 7_000_000
_LEAST_SAMPLES = 13
_ROUND_SECONDS = 0.2
_RECHECK_SECONDS = 0.5
# A thread with a finding is sampled again this often: it may have gone on to another loop.
_RESAMPLE_SECONDS = 2
_MAX_SUSPECTS = 32
_MAX_FINDINGS = 1000


@dataclass
class _Suspect:
    process: Process
    tid: int
    since: float
    activity: Activity
    # The link that samples it, while it is being examined.
    sampler: int | None = None
    sampled_at: float = 0
    examination: Examination = field(default_factory=Examination)
    # The index of its finding, and since when it has looked like a CPU loop.
    finding: int | None = None
    computing_since: float | None = None


class SpinDetector:
    def __init__(
        self,
        recording: Recording,
        on_spin: Callable[[Spin], None],
        *,
        only_before_exec: bool = False,
        cpu_loop_seconds: float = 0,
    ) -> None:
        self._recording = recording
        self._on_spin = on_spin
        self._only_before_exec = only_before_exec
        self._cpu_loop_seconds = cpu_loop_seconds
        self._burners = Burners()
        self._suspects: dict[int, _Suspect] = {}
        self._next_round = 0.0
        self.histories = Histories(recording.kernel)
        self.spins: list[Spin] = []
        # The processes that burned CPU and got work done, by pid.
        self.busy: dict[int, str] = {}
        recording.kernel.on(const.EVENT_SAMPLE, self._on_sample)

    def poll(self, elapsed: float) -> None:
        if elapsed < self._next_round:
            return
        self._next_round = elapsed + _ROUND_SECONDS
        for suspect in list(self._suspects.values()):
            try:
                if not self._review(suspect, elapsed):
                    self._dismiss(suspect, elapsed)
            except OSError:
                self._dismiss(suspect, elapsed)

        members = self._recording.members()
        if self._only_before_exec:
            members = members[members["lineage"]["has_execed"] == 0]
        for pid in self._burners.busy_pids(members["pid"].tolist()):
            with contextlib.suppress(OSError):
                self._suspect_threads(Process(pid), elapsed)

    def close(self) -> None:
        for suspect in self._suspects.values():
            self._stop_sampling(suspect)

    def _suspect_threads(self, process: Process, elapsed: float) -> None:
        for tid in self._burners.running_threads(process):
            if tid not in self._suspects:
                suspect = _Suspect(process, tid, elapsed, activity(process, tid))
                if self._start_sampling(suspect):
                    self._suspects[tid] = suspect

    def _start_sampling(self, suspect: _Suspect) -> bool:
        if sum(each.sampler is not None for each in self._suspects.values()) >= _MAX_SUSPECTS:
            return False
        program = self._recording.kernel.programs.load("on_sample", PERF_SAMPLE)
        clock = perf_event_open(
            suspect.tid, _SOFTWARE_EVENTS, _CPU_CLOCK, period=_SAMPLE_NANOSECONDS
        )
        suspect.sampler = link_perf_event(program, clock)
        return True

    def _review(self, suspect: _Suspect, elapsed: float) -> bool:
        """Returns whether the thread is still of interest."""
        seconds, examination = elapsed - suspect.since, suspect.examination
        is_sampled = suspect.sampler is not None
        if seconds < (EXAMINATION_SECONDS if is_sampled else _RECHECK_SECONDS):
            return True
        before, now = suspect.activity, activity(suspect.process, suspect.tid)
        if not is_burning(before, now, seconds):
            return False
        if is_sampled and len(examination.samples) < _LEAST_SAMPLES:
            return True
        began = suspect.since
        suspect.since, suspect.activity, suspect.examination = elapsed, now, Examination()
        if not is_sampled:
            if elapsed - suspect.sampled_at >= _RESAMPLE_SECONDS:
                self._start_sampling(suspect)
            return True
        suspect.sampled_at = elapsed

        loop = examination.loop()
        if not loop:
            if len(self.busy) < _MAX_FINDINGS:
                self.busy[suspect.process.pid] = str(suspect.process)
            return False
        if suspect.computing_since is None:
            suspect.computing_since = began
        if loop.kind == "cpu" and elapsed - suspect.computing_since < self._cpu_loop_seconds:
            return True
        entry = self._recording.kernel.traced(suspect.process)
        if not entry or (self._only_before_exec and entry.lineage.has_execed):
            return False
        share = min(1, (now.cpu_seconds - before.cpu_seconds) / seconds)
        self._record(suspect, self._describe(suspect, examination, loop, entry, share, began))
        return True

    def _describe(
        self,
        suspect: _Suspect,
        examination: Examination,
        loop: Loop,
        entry: Any,
        share: float,
        began: float,
    ) -> Spin:
        process, stacks = suspect.process, self._recording.stacks
        blocked, handled = examination.always_blocked(), examination.samples[-1].handled
        fate = sigterm_fate(process, suspect.tid, blocked)
        waiters = tuple(find_waiters(process, self.histories))
        raw = [stacks.raw(handled.stack)] if loop.kind == "fault" else examination.stacks
        return Spin(
            process.pid,
            suspect.tid,
            process.read_name(),
            loop.kind,
            loop.cycle,
            round(loop.per_second),
            round(share, 2),
            *typical_stack(stacks.named(raw)),
            self._recording.birth_of(entry.lineage, time.monotonic_ns()),
            tuple(signals_in(blocked)),
            *fate,
            waiters,
            fault_of(handled, process.pid) if loop.kind == "fault" else None,
            found_at=began,
        )

    def _record(self, suspect: _Suspect, spin: Spin) -> None:
        """A thread that stays in a loop, or takes it up again, is the same finding."""
        self._stop_sampling(suspect)
        self._end_finding(suspect, spin.found_at)
        for index, known in enumerate(self.spins):
            if is_same_loop(known, spin):
                is_pending = spin.sigterm_is_pending
                self.spins[index] = replace(known, ended_at=None, sigterm_is_pending=is_pending)
                suspect.finding = index
                return
        if len(self.spins) == _MAX_FINDINGS:
            self._recording.kernel.control.dropped_events += 1
            return
        suspect.finding = len(self.spins)
        self.spins.append(spin)
        self._on_spin(spin)

    def _dismiss(self, suspect: _Suspect, elapsed: float) -> None:
        self._stop_sampling(self._suspects.pop(suspect.tid))
        self._end_finding(suspect, elapsed)

    def _end_finding(self, suspect: _Suspect, elapsed: float) -> None:
        if suspect.finding is not None:
            self.spins[suspect.finding] = replace(self.spins[suspect.finding], ended_at=elapsed)
            suspect.finding = None

    def _stop_sampling(self, suspect: _Suspect) -> None:
        if suspect.sampler is not None:
            os.close(suspect.sampler)
            suspect.sampler = None

    def _on_sample(self, record: bytes) -> None:
        sample = struct.sample_event.from_buffer_copy(record)
        stack = self._recording.stacks.take(sample.stack)
        history = self.histories.take(sample.event.tid)
        if suspect := self._suspects.get(sample.event.tid):
            suspect.examination.samples.append(sample)
            suspect.examination.stacks.append(stack)
            if history:
                suspect.examination.histories.append(history)

"""Watches the traced processes for threads that burn CPU, samples them, and names their loops."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tracer.abi import const, struct
from tracer.capture.model.children import Spin, SpinKind
from tracer.capture.model.processes import ProcessInfo
from tracer.kernel.bpf import link_perf_event, perf_event_open
from tracer.kernel.programs import PERF_SAMPLE
from tracer.process.proc.process import Process
from tracer.process.proc.threads import Activity, activity
from tracer.recording.spins.busy_threads import BusyThreads, is_busy
from tracer.recording.spins.histories import Histories
from tracer.recording.spins.samples import (
    Loop,
    SampleWindow,
    is_same_loop,
    sigterm_disposition,
    typical_stack,
)
from tracer.recording.spins.waiters import find_waiters
from tracer.recording.syscalls.faults import fault_of
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.signals import signals_in

WATCH_FILES = ("syscalls/watch.c",)
SAMPLING_SECONDS = 0.7

# The software CPU clock, which needs no hardware counters. It runs only while the thread does.
_SOFTWARE_EVENTS, _CPU_CLOCK = 1, 0
_SAMPLE_NANOSECONDS = 7_000_000
_LEAST_SAMPLES = 13
_ROUND_SECONDS = 0.2
_RECHECK_SECONDS = 0.5
# A thread with a finding is sampled again this often: it may have gone on to another loop.
_RESAMPLE_SECONDS = 2
_MAX_SAMPLED_THREADS = 32
_MAX_FINDINGS = 1000


@dataclass
class _Candidate:
    process: Process
    tid: int
    since: float
    activity: Activity
    # The link that samples it, while it is being examined.
    sampler: int | None = None
    sampled_at: float = 0
    window: SampleWindow = field(default_factory=SampleWindow)
    # The index of its finding, and since when it has looked like a CPU loop.
    finding: int | None = None
    computing_since: float | None = None


class SpinDetector:
    """Finds the spinning threads, for `spin` and `forkcrash`."""

    def __init__(
        self,
        recorder: SyscallRecorder,
        on_spin: Callable[[Spin], None],
        *,
        only_before_exec: bool = False,
        cpu_loop_seconds: float = 0,
    ) -> None:
        self._recorder = recorder
        self._on_spin = on_spin
        self._only_before_exec = only_before_exec
        self._cpu_loop_seconds = cpu_loop_seconds
        self._busy_threads = BusyThreads()
        self._candidates: dict[int, _Candidate] = {}
        self._next_round = 0.0
        self.histories = Histories(recorder.kernel)
        self.spins: list[Spin] = []
        # The processes that burned CPU and got work done, by pid.
        self.busy: dict[int, ProcessInfo] = {}
        recorder.kernel.on(const.EVENT_SAMPLE, self._on_sample)

    def poll(self, elapsed: float) -> None:
        if elapsed < self._next_round:
            return
        self._next_round = elapsed + _ROUND_SECONDS
        for candidate in list(self._candidates.values()):
            try:
                if not self._review(candidate, elapsed):
                    self._dismiss(candidate, elapsed)
            except OSError:
                self._dismiss(candidate, elapsed)

        members = self._recorder.members()
        if self._only_before_exec:
            members = members[members["lineage"]["has_execed"] == 0]
        for pid in self._busy_threads.busy_pids(members["pid"].tolist()):
            with contextlib.suppress(OSError):
                self._add_candidates(Process(pid), elapsed)

    def close(self) -> None:
        for candidate in self._candidates.values():
            self._stop_sampling(candidate)

    def _add_candidates(self, process: Process, elapsed: float) -> None:
        for tid in self._busy_threads.running_threads(process):
            if tid not in self._candidates:
                candidate = _Candidate(process, tid, elapsed, activity(process, tid))
                if self._start_sampling(candidate):
                    self._candidates[tid] = candidate

    def _start_sampling(self, candidate: _Candidate) -> bool:
        if (
            sum(each.sampler is not None for each in self._candidates.values())
            >= _MAX_SAMPLED_THREADS
        ):
            return False
        program = self._recorder.kernel.programs.load("on_sample", PERF_SAMPLE)
        clock = perf_event_open(
            candidate.tid, _SOFTWARE_EVENTS, _CPU_CLOCK, period=_SAMPLE_NANOSECONDS
        )
        candidate.sampler = link_perf_event(program, clock)
        return True

    def _review(self, candidate: _Candidate, elapsed: float) -> bool:
        """Returns whether the thread is still of interest."""
        seconds, window = elapsed - candidate.since, candidate.window
        is_sampled = candidate.sampler is not None
        if seconds < (SAMPLING_SECONDS if is_sampled else _RECHECK_SECONDS):
            return True
        before, now = candidate.activity, activity(candidate.process, candidate.tid)
        if not is_busy(before, now, seconds):
            return False
        if is_sampled and len(window.samples) < _LEAST_SAMPLES:
            return True
        began = candidate.since
        candidate.since, candidate.activity, candidate.window = elapsed, now, SampleWindow()
        if not is_sampled:
            if elapsed - candidate.sampled_at >= _RESAMPLE_SECONDS:
                self._start_sampling(candidate)
            return True
        candidate.sampled_at = elapsed

        loop = window.loop()
        if not loop:
            if len(self.busy) < _MAX_FINDINGS:
                self.busy[candidate.process.pid] = candidate.process.info
            return False
        if candidate.computing_since is None:
            candidate.computing_since = began
        if (
            loop.kind == SpinKind.CPU
            and elapsed - candidate.computing_since < self._cpu_loop_seconds
        ):
            return True
        entry = self._recorder.kernel.traced(candidate.process)
        if not entry or (self._only_before_exec and entry.lineage.has_execed):
            return False
        share = min(1, (now.cpu_seconds - before.cpu_seconds) / seconds)
        self._record(candidate, self._describe(candidate, window, loop, entry, share, began))
        return True

    def _describe(
        self,
        candidate: _Candidate,
        window: SampleWindow,
        loop: Loop,
        entry: Any,
        share: float,
        began: float,
    ) -> Spin:
        process, stacks = candidate.process, self._recorder.stacks
        blocked, handled = window.always_blocked(), window.samples[-1].handled
        fate = sigterm_disposition(process, candidate.tid, blocked)
        waiters = tuple(find_waiters(process, self.histories))
        raw = [stacks.raw(handled.stack)] if loop.kind == SpinKind.FAULT else window.stacks
        return Spin(
            process.pid,
            candidate.tid,
            process.read_name(),
            loop.kind,
            loop.cycle,
            round(loop.per_second),
            round(share, 2),
            *typical_stack(stacks.named(raw)),
            self._recorder.ancestry_of(entry.lineage, time.monotonic_ns()),
            tuple(signals_in(blocked)),
            *fate,
            waiters,
            fault_of(handled, process.pid) if loop.kind == SpinKind.FAULT else None,
            found_at=began,
        )

    def _record(self, candidate: _Candidate, spin: Spin) -> None:
        """A thread that stays in a loop, or takes it up again, is the same finding."""
        self._stop_sampling(candidate)
        self._end_finding(candidate, spin.found_at)
        for index, known in enumerate(self.spins):
            if is_same_loop(known, spin):
                is_pending = spin.sigterm_is_pending
                self.spins[index] = replace(known, ended_at=None, sigterm_is_pending=is_pending)
                candidate.finding = index
                return
        if len(self.spins) == _MAX_FINDINGS:
            self._recorder.kernel.count_dropped(events=1)
            return
        candidate.finding = len(self.spins)
        self.spins.append(spin)
        self._on_spin(spin)

    def _dismiss(self, candidate: _Candidate, elapsed: float) -> None:
        self._stop_sampling(self._candidates.pop(candidate.tid))
        self._end_finding(candidate, elapsed)

    def _end_finding(self, candidate: _Candidate, elapsed: float) -> None:
        if candidate.finding is not None:
            self.spins[candidate.finding] = replace(self.spins[candidate.finding], ended_at=elapsed)
            candidate.finding = None

    def _stop_sampling(self, candidate: _Candidate) -> None:
        if candidate.sampler is not None:
            os.close(candidate.sampler)
            candidate.sampler = None

    def _on_sample(self, record: bytes) -> None:
        sample = struct.sample_event.from_buffer_copy(record)
        stack = self._recorder.stacks.take(sample.stack)
        history = self.histories.take(sample.event.tid)
        if candidate := self._candidates.get(sample.event.tid):
            candidate.window.samples.append(sample)
            candidate.window.stacks.append(stack)
            if history:
                candidate.window.histories.append(history)

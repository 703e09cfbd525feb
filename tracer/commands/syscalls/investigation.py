"""Streams the recorder's calls, and adds them up."""

import contextlib
import ctypes
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from tracer.abi import const, struct
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.run import Run
from tracer.capture.model.syscalls import Call, CallsCapture, CallTotal, DoubleClose
from tracer.process.proc.process import Process
from tracer.process.proc.threads import current_wait
from tracer.recording.syscalls.notation import body_text, call_text
from tracer.recording.syscalls.record import CallEvent, RawCall, call_name, error_name
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.session.recorded import SyscallInvestigation

MAX_KEPT_CALLS = 1_000_000
_MAX_WAITING = 1000


@dataclass(frozen=True)
class CallsOptions:
    """The options of `syscalls`, parsed and checked."""

    chosen: Collection[str]
    follow: bool = False
    only_failed: bool = False
    stacks: bool = False
    payloads: bool = False
    # Whether each call is printed as it happens, and whether it is kept for the capture.
    print_calls: bool = True
    keep_calls: bool = False


class CallsInvestigation(SyscallInvestigation):
    """The `syscalls` command."""

    def __init__(self, options: CallsOptions) -> None:
        super().__init__(
            SyscallRecorder(
                ["syscalls/stream.c"],
                follow=options.follow,
                chosen=options.chosen,
                payloads=options.payloads,
            )
        )
        self._options = options
        self._recorder.kernel.configure(
            streams_calls=options.print_calls or options.keep_calls,
            streams_stacks=options.stacks,
            only_failed=options.only_failed,
        )
        self._recorder.kernel.on(const.EVENT_CALL, self._on_call)
        self._arrived: list[CallEvent] = []
        self._unprinted: list[Call] = []
        self._kept: list[Call] = []
        self._not_kept = self._not_printed = 0
        self._waiting: list[Call] = []
        # On the kernel's clock, in nanoseconds.
        self._origin = 0

    def start(self) -> str:
        subject = super().start()
        self._origin = time.monotonic_ns()
        return subject

    def poll(self, elapsed: float) -> None:
        super().poll(elapsed)
        self._decode_arrived()

    def status(self) -> str:
        return f"{sum(total.count for total in self._totals()):,} calls"

    def stop(self) -> None:
        self._waiting = self._find_waiting()
        super().stop()
        self._decode_arrived()

    def has_news(self) -> bool:
        return bool(self._unprinted)

    def news(self, run: Run) -> CallsCapture:
        calls, self._unprinted = self._unprinted, []
        return CallsCapture(run, tuple(calls))

    def skip_news(self) -> None:
        if not self._options.keep_calls:
            self._recorder.kernel.count_dropped(events=len(self._unprinted))
        self._not_printed += len(self._unprinted)
        self._unprinted = []

    def capture(self, run: Run) -> CallsCapture:
        if self._not_printed:
            note = Caveat(CaveatKind.STREAM_NOT_READ, figures=(self._not_printed,))
            run = replace(run, notes=(*run.notes, note))
        if children := self._recorder.kernel.untraced_children:
            gap = Caveat(CaveatKind.UNTRACED_CHILDREN, figures=(children,))
            run = replace(run, gaps=(*run.gaps, gap))
        double_closes = self._double_closes()
        return CallsCapture(
            self._recorder.finished_run(run),
            tuple(self._kept),
            self._not_kept,
            self._totals(),
            double_closes,
            tuple(self._waiting),
        )

    def _on_call(self, record: bytes) -> None:
        self._arrived.append(CallEvent(record))

    def _decode_arrived(self) -> None:
        arrived, self._arrived, origin = self._arrived, [], self._origin
        calls = [
            Call(max(0, e.start - origin) / 1e9, e.pid, e.tid, body_text(e.body), e.duration / 1e9)
            for e in arrived
        ]
        if self._options.stacks:
            stacks = self._recorder.stacks.named(
                [self._recorder.stacks.raw(each.stack) for each in arrived]
            )
            for call, each, stack in zip(calls, arrived, stacks, strict=True):
                call.stack = stack if each.stack else None
        if self._options.keep_calls:
            room = MAX_KEPT_CALLS - len(self._kept)
            self._kept += calls[:room]
            self._not_kept += len(calls[room:])
        if self._options.print_calls:
            self._unprinted += calls

    def _totals(self) -> tuple[CallTotal, ...]:
        kinds, sums = self._recorder.kernel.maps["totals"].read_all(
            struct.call_kind, struct.call_totals
        )
        columns = (
            kinds.tolist(),
            *(sums[n].sum(axis=1).tolist() for n in ("count", "nanoseconds")),
        )
        return tuple(
            CallTotal(
                call_name(number, is_32_bit), error_name(error) if error else None, count, ns / 1e9
            )
            for (number, is_32_bit, error), count, ns in zip(*columns, strict=True)
        )

    def _double_closes(self) -> tuple[DoubleClose, ...]:
        keys, counts = self._recorder.kernel.maps["bad_closes"].read_all(
            struct.bad_close, ctypes.c_uint64
        )
        self._recorder.kernel.dispatch()
        raw = self._recorder.stacks.raw
        never_open: dict[object, int] = defaultdict(int)
        closed_before: dict[object, int] = defaultdict(int)
        groups = defaultdict(list)
        for (first, second, root, descriptor), count in zip(
            keys.tolist(), counts.tolist(), strict=True
        ):
            (never_open if descriptor < 0 else closed_before)[raw(second)] += count
            if descriptor >= 0:
                groups[root, raw(first), raw(second)].append((descriptor, count))
        # A loop that closes every number, open or not, also meets some that were closed before.
        found = [
            DoubleClose(
                root,
                tuple(sorted({descriptor for descriptor, _ in closes})),
                sum(count for _, count in closes),
                *self._recorder.stacks.named([first, second]),
            )
            for (root, first, second), closes in groups.items()
            if never_open[second] <= closed_before[second]
        ]
        return tuple(sorted(found, key=lambda each: -each.count))

    def _find_waiting(self) -> list[Call]:
        """A call is recorded when it returns, and that of a hung process never does."""
        waiting: list[Call] = []
        now = (time.monotonic_ns() - self._origin) / 1e9
        for pid in self._recorder.members()["pid"].tolist():
            with contextlib.suppress(OSError):
                process = Process(pid)
                for tid in process.threads()[: _MAX_WAITING - len(waiting)]:
                    wait = current_wait(tid)
                    if wait and wait.name in self._options.chosen:
                        text = call_text(RawCall.in_progress(wait.number, wait.arguments))
                        waiting.append(Call(now, pid, tid, text))
                        if self._options.stacks:
                            raw = self._recorder.stacks.of_waiting_thread(process, tid)
                            waiting[-1].stack = self._recorder.stacks.named([raw])[0]
        return waiting

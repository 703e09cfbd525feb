"""The trace loop that every command runs."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tracer.capture.model.run import Capture, Run
from tracer.session.host import this_host
from tracer.session.investigation import Investigation
from tracer.session.progress import Display
from tracer.session.suspension import suspend
from tracer.session.targets import Targets
from tracer.units import format_duration

_TICK_SECONDS = 0.25
_RESCAN_SECONDS = 1.0
_NAMES_IN_ANNOUNCEMENT = 4
_ANNOUNCEMENT_SECONDS = 0.1


@dataclass
class Periodic:
    """Something to do with a capture while the trace goes on."""

    seconds: float
    action: Callable[[Capture], None]
    due: float = 0


class Listener(Protocol):
    """Whoever gets the findings while the trace goes on."""

    def news(self, capture: Capture) -> None: ...

    def has_gone(self) -> bool:
        """Returns whether nothing would become of further findings."""


class Trace:
    """Runs an investigation until the time is up, the targets end or the user stops it."""

    def __init__(
        self, investigation: Investigation, targets: Targets, display: Display, listener: Listener
    ) -> None:
        self._investigation = investigation
        self._targets = targets
        self._display = display
        self._progress = investigation.progress
        self._progress.display = display
        self._listener = listener
        # When recording began: since the Unix epoch, and on the monotonic clock.
        self._started = self._clock = 0.0

    def run(self, duration: float | None, periodic: list[Periodic]) -> Capture:
        self._targets.hand_to(self._investigation)
        with self._signals() as signal_fd:
            subject = self._investigation.start()
            self._targets.watch_children(self._investigation)
            self._started, self._clock = time.time(), time.monotonic()
            self._announce(subject, duration)
            if launch := self._targets.launch:
                self._display.flush(_ANNOUNCEMENT_SECONDS)
                launch.release()
            self._loop(signal_fd, duration or float("inf"), periodic)
            self._display.show_status("")
            self._targets.watch_children(self._investigation, is_last=True)
            run = self._run()
            self._investigation.stop()
            self._pass_on_news()
            return self._investigation.capture(run)

    def _loop(self, signal_fd: int, duration: float, periodic: list[Periodic]) -> None:
        investigation, targets = self._investigation, self._targets
        awaits_more = targets.awaits_more(investigation)
        for each in periodic:
            each.due = each.seconds
        next_status, next_rescan = 0.0, _TICK_SECONDS
        while True:
            running = targets.running()
            investigation.poll(self._elapsed())
            self._pass_on_news()
            if (
                self._progress.has_signal
                or self._listener.has_gone()
                or self._elapsed() >= duration
            ):
                return
            if not (running or awaits_more or investigation.has_descendants()):
                return

            targets.watch_children(investigation)
            if self._elapsed() >= next_rescan:
                targets.add_new(investigation)
                next_rescan = self._elapsed() + _RESCAN_SECONDS
            for each in periodic:
                if self._elapsed() >= each.due:
                    each.action(investigation.capture(self._run()))
                    each.due = (self._elapsed() // each.seconds + 1) * each.seconds
            if self._elapsed() >= next_status:
                clock = time.strftime("%H:%M:%S", time.gmtime(self._elapsed()))
                self._display.show_status(f"{clock}  {investigation.status()}")
                next_status = self._elapsed() + _TICK_SECONDS

            wake_at = min(duration, next_status, *(each.due for each in periodic))
            poller = select.poll()
            for fd in (signal_fd, *investigation.ready_fds, targets.exit_fd):
                poller.register(fd, select.POLLIN)
            poller.poll(max(0, wake_at - self._elapsed()) * 1000)
            with contextlib.suppress(BlockingIOError):
                os.read(signal_fd, 4096)

    def _elapsed(self) -> float:
        return time.monotonic() - self._clock

    def _pass_on_news(self) -> None:
        if self._display.is_backed_up:
            self._investigation.skip_news()
        elif self._investigation.has_news():
            self._listener.news(self._investigation.news(self._run()))

    def _run(self) -> Run:
        processes, notes = self._targets.describe(self._investigation), tuple(self._targets.notes)
        seconds = self._elapsed()
        gaps = self._targets.gaps(seconds)
        return Run(self._started, seconds, this_host(), processes, notes=notes, gaps=gaps)

    def _announce(self, subject: str, duration: float | None) -> None:
        names = [str(process) for process in self._targets.describe(self._investigation)]
        if len(names) > _NAMES_IN_ANNOUNCEMENT:
            names = [f"{len(names)} processes"]
        whose = f" of {', '.join(names)}" if names else ""
        end = f" for {format_duration(duration)}." if duration else ". Ctrl-C prints the report."
        self._display.say(f"Tracing {subject}{whose}{end}")

    @contextlib.contextmanager
    def _signals(self) -> Iterator[int]:
        """Yields a descriptor that each signal makes readable."""

        def interrupt(number: int, _frame: object) -> None:
            if number == signal.SIGTSTP:
                suspend(self._investigation.needs_attention)
            else:
                self._progress.on_signal()

        numbers = [signal.SIGINT, signal.SIGTERM]
        # nohup ignores SIGHUP, and means it.
        numbers += (
            n for n in (signal.SIGHUP, signal.SIGTSTP) if signal.getsignal(n) != signal.SIG_IGN
        )
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        # The handlers stay: sudo and timeout repeat a signal, and that must not cut the report.
        for number in numbers:
            signal.signal(number, interrupt)
        try:
            yield read_end
        finally:
            signal.set_wakeup_fd(-1)
            if signal.SIGTSTP in numbers:
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.close(read_end)
            os.close(write_end)

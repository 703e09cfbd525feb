"""Saves a trace's captures on a thread, so that a slow disk holds nothing up."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tracer.capture.format.file import CaptureFile
from tracer.capture.model.run import Capture
from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError


class Saver:
    """A capture that cannot be saved stops neither the trace nor its report."""

    def __init__(self, path: Path, *, force: bool) -> None:
        self._file = CaptureFile(path, force=force)
        self._worker = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None
        self._has_warned = False

    def save_if_idle(self, capture: Capture) -> None:
        if self._latest and not self._latest.done():
            return
        try:
            self.finish()
            self._has_warned = False
        except MemtraceError as error:
            if not self._has_warned:
                terminal.say(f"{error.cause} Tracing goes on, and saving is tried again.")
            self._has_warned = True
        self.save(capture)

    def save(self, capture: Capture) -> None:
        self._latest = self._worker.submit(self._file.save, capture)

    def finish(self) -> None:
        """Waits for the last save, and raises what that did."""
        if self._latest:
            self._latest.result()

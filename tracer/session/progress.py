"""Long work that shows how far it is, and that Ctrl-C ends."""

import math
import time
from typing import Protocol

# sudo and timeout pass one signal on several times.
_REPEAT_SECONDS = 0.3
_STATUS_SECONDS = 0.2
_FIRST_LINE_SECONDS, _LINE_SECONDS = 1, 10


class Display(Protocol):
    """Where a trace shows its messages and its status line."""

    # Whether a status line is shown.
    is_live: bool

    @property
    def is_backed_up(self) -> bool:
        """Whether so much waits to be printed that no more should be added."""

    def flush(self, seconds: float | None = None) -> None: ...
    def say(self, text: str) -> None: ...
    def show_status(self, text: str) -> None: ...


class Interrupted(Exception):
    """The user pressed Ctrl-C during long work."""


class Progress:
    """Shows the status of long work, and raises Interrupted in it after a signal."""

    def __init__(self) -> None:
        self.display: Display | None = None
        self._first_signal = math.inf
        self._is_working = self._is_cancelled = False
        self._next_status = self._next_line = math.inf

    @property
    def has_signal(self) -> bool:
        return self._first_signal < math.inf

    def on_signal(self) -> None:
        """Notes a signal.

        Only a signal that comes during the work cancels it, and not the one that led to it.
        """
        now = time.monotonic()
        is_repeat = 0 <= now - self._first_signal < _REPEAT_SECONDS
        self._is_cancelled |= self._is_working and not is_repeat
        self._first_signal = min(self._first_signal, now)

    def __enter__(self) -> None:
        now, self._is_working = time.monotonic(), True
        self._next_status, self._next_line = now + _STATUS_SECONDS, now + _FIRST_LINE_SECONDS

    def __exit__(self, *_: object) -> None:
        self._is_working = False
        if self.display:
            self.display.show_status("")

    def is_due(self) -> bool:
        """Whether it is time for `show`. Raises Interrupted after Ctrl-C."""
        if self._is_cancelled:
            raise Interrupted
        return time.monotonic() >= self._next_status

    def show(self, text: str) -> None:
        now, line = time.monotonic(), f"{text}. Ctrl-C skips the rest."
        self._next_status = now + _STATUS_SECONDS
        if self.display and self.display.is_live:
            self.display.show_status(line)
        elif self.display and now >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            self.display.say(line)

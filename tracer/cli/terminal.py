"""Standard output for reports, standard error for status, and a status line on a terminal."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable

from tracer.errors import MemtraceError
from tracer.render.text import clip, paragraph, printable

_CLEAR_LINE = "\r\x1b[K"


class Terminal:
    def __init__(self) -> None:
        self._has_status = False
        # The reader of standard output has gone, as `head` does.
        self.is_unread = False

    def say(self, text: str) -> None:
        self.say_lines(f"{printable(text)}\n")

    def say_lines(self, rendered: str) -> None:
        """For text that a renderer has made safe."""
        self.show_status("")
        self._to_stderr(rendered)

    def fail(self, cause: str, remedy: str) -> None:
        for line in (*paragraph(f"memtrace: {cause}"), *paragraph(remedy)):
            self.say(line)

    def show_status(self, text: str) -> None:
        """An empty text removes the line."""
        if (text or self._has_status) and os.isatty(2) and os.environ.get("TERM") != "dumb":
            self._has_status = bool(text)
            with contextlib.suppress(OSError):
                width = os.get_terminal_size(2).columns or 80
                self._to_stderr(_CLEAR_LINE + clip(text, width - 1))

    def report(self, pieces: Iterable[str]) -> None:
        self.show_status("")
        try:
            for piece in pieces:
                sys.stdout.buffer.write(piece.encode())
            sys.stdout.buffer.flush()
        except OSError as error:
            # Python flushes again as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            self.is_unread = True
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise MemtraceError(
                    f"Cannot write the report: {error.strerror}.", "Send it somewhere else."
                ) from None

    def _to_stderr(self, text: str) -> None:
        # After SIGHUP the terminal is gone, and the report must still be finished.
        with contextlib.suppress(OSError):
            data = text.encode()
            while data:
                data = data[os.write(2, data) :]


terminal = Terminal()

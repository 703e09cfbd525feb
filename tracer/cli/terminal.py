"""Standard output for reports, standard error for status, and a status line on a terminal."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterable

from tracer.errors import MemtraceError
from tracer.render.text import clip, paragraph, printable

_CLEAR = "\r\x1b[J"


class Terminal:
    def __init__(self) -> None:
        self.is_live = os.isatty(2) and os.environ.get("TERM") != "dumb"
        # Lines that stand above the status line, and are redrawn with it.
        self.panel: list[str] = []
        self._lines_drawn = 0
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
        """An empty text removes the line and the panel."""
        if not self.is_live or not (text or self._lines_drawn):
            return
        with contextlib.suppress(OSError):
            width, height = os.get_terminal_size(2)
            lines = [*self.panel[: (height or 24) - 2], text] if text else []
            back = f"\x1b[{self._lines_drawn - 1}A" if self._lines_drawn > 1 else ""
            self._to_stderr(
                back + _CLEAR + "\n".join(clip(each, (width or 80) - 1) for each in lines)
            )
            self._lines_drawn = len(lines)

    def report(self, pieces: Iterable[str | bytes]) -> None:
        self.show_status("")
        try:
            for piece in pieces:
                sys.stdout.buffer.write(piece.encode() if isinstance(piece, str) else piece)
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

"""Standard output for reports, standard error for status, and a status line on a terminal."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterable

from tracer.cli.stream import Stream
from tracer.errors import MemtraceError
from tracer.render.text import clip, paragraph, printable

_CLEAR = "\r\x1b[J"
_OUTPUT, _ERRORS = 1, 2
_MAX_BACKLOG_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**16


class Terminal:
    """Writes for the user, without making the trace wait for a slow reader."""

    def __init__(self) -> None:
        self.is_live = os.isatty(_ERRORS) and os.environ.get("TERM") != "dumb"
        # Lines that stand above the status line, and are redrawn with it.
        self.panel: list[str] = []
        self._lines_drawn = 0
        self._output = Stream()

    @property
    def is_unread(self) -> bool:
        """Whether standard output is full, or its reader has gone, as `head` does."""
        return _OUTPUT in self._output.errors

    @property
    def is_backed_up(self) -> bool:
        return self._output.backlog + self._errors.backlog > _MAX_BACKLOG_BYTES

    def say(self, text: str) -> None:
        self.say_lines(f"{printable(text)}\n")

    def say_lines(self, rendered: str) -> None:
        """Prints text that a renderer has already made safe for a terminal."""
        self.show_status("")
        self._errors.write(_ERRORS, rendered.encode())

    def fail(self, cause: str, remedy: str) -> None:
        for line in (*paragraph(f"memtrace: {cause}"), *paragraph(remedy)):
            self.say(line)

    def show_status(self, text: str) -> None:
        """An empty text removes the line and the panel."""
        if not self.is_live or (self._errors.backlog if text else not self._lines_drawn):
            return
        with contextlib.suppress(OSError):
            width, height = os.get_terminal_size(_ERRORS)
            lines = [*self.panel[: (height or 24) - 2], text] if text else []
            back = f"\x1b[{self._lines_drawn - 1}A" if self._lines_drawn > 1 else ""
            drawn = back + _CLEAR + "\n".join(clip(each, (width or 80) - 1) for each in lines)
            self._errors.write(_ERRORS, drawn.encode())
            self._lines_drawn = len(lines)

    def report_early(self, text: str) -> None:
        """Returns at once, since a trace is running."""
        self.show_status("")
        self._output.write(_OUTPUT, text.encode())

    def report(self, pieces: Iterable[str | bytes]) -> None:
        self.show_status("")
        self._output.flush()
        chunk = bytearray()
        for piece in pieces:
            chunk += piece.encode() if isinstance(piece, str) else piece
            if len(chunk) >= _CHUNK_BYTES:
                self._output.write_now(_OUTPUT, bytes(chunk))
                chunk.clear()
            if self.is_unread:
                break
        self._output.write_now(_OUTPUT, bytes(chunk))
        # After SIGHUP the terminal is gone.
        error = self._output.errors.get(_OUTPUT)
        if error and error.errno not in (errno.EPIPE, errno.EIO):
            raise MemtraceError(
                f"Cannot write the report: {error.strerror}.", "Send it somewhere else."
            )

    def flush(self, seconds: float | None = None) -> None:
        self._errors.flush(seconds)
        self._output.flush(seconds)

    @functools.cached_property
    def _errors(self) -> Stream:
        """What goes to one file stays in order."""
        is_same = os.path.sameopenfile(_OUTPUT, _ERRORS)
        return self._output if is_same else Stream()


terminal = Terminal()

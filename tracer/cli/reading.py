"""What `report` and `diff` share: opening captures as their options say, and writing the result."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracer.analysis.filters import filter_counts, filtered
from tracer.analysis.suppressions import read_rules, suppress, suppress_types
from tracer.capture.format.opening import is_capture, open_capture
from tracer.capture.model.census import CensusCapture
from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.run import Capture
from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError
from tracer.render.text import join_words
from tracer.render.view import View
from tracer.render.words import describe_filter
lazy from tracer.binary.renaming import Renamer


@dataclass(frozen=True)
class ReadOptions:
    """Its members are the options of `format_options`."""

    form: str
    as_json: bool
    output: Path | None
    focus: re.Pattern[str] | None
    ignore: re.Pattern[str] | None
    debug_dirs: Sequence[Path]
    debuginfod: bool
    suppress: Sequence[Path]
    top: int | None
    sort: str
    check: bool

    @property
    def format(self) -> str:
        return "json" if self.as_json else self.form

    @property
    def view(self) -> View:
        return View(self.top, self.sort, summary=True, calls=True, is_saved=True)

    def read(self, *paths: Path) -> list[Capture]:
        """Refuses a --focus that leaves no stack in any of them."""
        captures = [self._read(path) for path in paths]
        counts = filter_counts(*(each.run for each in captures))
        if self.focus and counts.left_out and not counts.kept:
            raise MemtraceError(
                f"{describe_filter(counts)} Nothing is left to report on.",
                "--focus takes a regular expression for a function or module: check its spelling.",
            )
        return captures

    def _read(self, path: Path) -> Capture:
        rules = [rule for each in self.suppress for rule in read_rules(each)]
        capture = (
            self._read_renamed(path) if self.debug_dirs or self.debuginfod else open_capture(path)
        )
        if isinstance(capture, HeapCapture):
            capture = suppress(capture, rules)
        elif isinstance(capture, CensusCapture):
            capture = suppress_types(capture, rules)
        return filtered(capture, self.focus, self.ignore)

    def write(self, pieces: Iterable[str | bytes], inputs: Sequence[Path]) -> None:
        if not self.output:
            if self.format == "pprof" and sys.stdout.isatty():
                raise MemtraceError("A pprof profile is binary.", "Give it a file with -o.")
            terminal.report(pieces)
            return
        try:
            if self.output.exists() and any(map(self.output.samefile, inputs)):
                raise MemtraceError(
                    f"{self.output} is the capture itself.", "Give -o another name."
                )
            if is_capture(self.output):
                raise MemtraceError(
                    f"{self.output} is a capture, which -o does not overwrite.",
                    "Give -o another name.",
                )
            with self.output.open("wb") as file:
                file.writelines(each.encode() if isinstance(each, str) else each for each in pieces)
        except OSError as error:
            raise MemtraceError(
                f"Cannot write {self.output}: {error.strerror}.", "Give -o another path."
            ) from None

    def _read_renamed(self, path: Path) -> Capture:

        renamer = Renamer(self.debug_dirs, debuginfod=self.debuginfod)
        capture = open_capture(path, renamer)
        if renamer.missing:
            terminal.say(
                f"Found no debug file with the build id of {join_words(sorted(renamer.missing))}."
            )
        return capture

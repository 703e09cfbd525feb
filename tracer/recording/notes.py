"""Remarks for the report, of which a long trace must not gather more and more."""

from collections.abc import Iterator

from tracer.capture.model.caveats import Caveat, CaveatKind

_MAX_NOTES = 20


class Notes:
    """A bounded collection of notes, which counts those that it leaves out."""

    def __init__(self) -> None:
        self._notes: list[Caveat] = []
        self._left_out = 0

    def add(self, note: Caveat) -> None:
        if note in self._notes:
            return
        if len(self._notes) < _MAX_NOTES:
            self._notes.append(note)
        else:
            self._left_out += 1

    def __iter__(self) -> Iterator[Caveat]:
        yield from self._notes
        if self._left_out:
            yield Caveat(CaveatKind.MORE_NOTES, figures=(self._left_out,))

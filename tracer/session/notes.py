"""Remarks for the report, of which a long trace must not gather more and more."""

from collections.abc import Iterator

from tracer.units import counted

_MAX_NOTES = 20


class Notes:
    def __init__(self) -> None:
        self._texts: list[str] = []
        self._left_out = 0

    def add(self, text: str) -> None:
        if text in self._texts:
            return
        if len(self._texts) < _MAX_NOTES:
            self._texts.append(text)
        else:
            self._left_out += 1

    def __iter__(self) -> Iterator[str]:
        yield from self._texts
        if self._left_out:
            yield f"{counted(self._left_out, 'more note')} of these kinds came later."

"""What processes held when they called exec, which frees everything."""

import contextlib
from collections.abc import Iterator

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.recording.blocks.history import HeapHistory
from tracer.recording.blocks.tables import HeapTables
from tracer.recording.notes import Notes

_MAX_KEPT = 8
# A program that ran for less and held less, and then made way for another, was only a wrapper.
_WRAPPER_NANOSECONDS, _WRAPPER_BYTES = 10**9, 2**20


class BeforeExec[T]:
    """Keeps the largest heaps that an exec has ended. T is what a command has of each heap."""

    def __init__(self, tables: HeapTables) -> None:
        self._tables = tables
        self._notes = Notes()
        # The bytes that each held, and its mm_id.
        self._kept: list[tuple[int, int, T]] = []
        self._left_out = 0

    def add(
        self,
        history: HeapHistory,
        heap: T,
        *,
        is_attached: bool,
        is_followed: bool = False,
        other_bytes: int = 0,
    ) -> None:
        """Takes a history that has just ended. `is_attached` is for a target that was running."""
        held = self._tables.level(history.mm_id).bytes + other_bytes
        if not is_followed:
            self._notes.add(Caveat(CaveatKind.EXEC_FREED, history.process.info, figures=(held,)))
        is_original = is_attached and not history.earlier_execs
        if not (held or history.ranges.all) or (not is_original and _was_wrapper(history, held)):
            self._tables.forget_address_space(history.mm_id)
            return
        self._kept.append((held, history.mm_id, heap))
        if len(self._kept) > _MAX_KEPT:
            smallest = min(range(len(self._kept)), key=lambda at: self._kept[at][0])
            self._tables.forget_address_space(self._kept.pop(smallest)[1])
            self._left_out += 1

    @property
    def heaps(self) -> list[T]:
        return [heap for _, _, heap in self._kept]

    def notes(self) -> Iterator[Caveat]:
        yield from self._notes
        if self._left_out:
            yield Caveat(CaveatKind.EXECS_NOT_LISTED, figures=(self._left_out,))


def _was_wrapper(history: HeapHistory, held: int) -> bool:
    """A daemon that reloads itself is none, since it execs its own file."""
    if history.exec_time - history.entered_at >= _WRAPPER_NANOSECONDS or held >= _WRAPPER_BYTES:
        return False
    with contextlib.suppress(OSError):
        return str(history.process.executable()) != history.program
    return True

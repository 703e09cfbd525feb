"""What processes held when they called exec, which frees everything."""

import contextlib
from dataclasses import replace

from tracer.heap.tables import HeapTables
from tracer.heap.traced import TracedHeap
from tracer.session.notes import Notes
from tracer.units import counted, format_size

_MAX_KEPT = 8
# A program that ran for less and held less, and then made way for another, was only a wrapper.
_WRAPPER_NANOSECONDS, _WRAPPER_BYTES = 10**9, 2**20


class BeforeExec:
    def __init__(self, tables: HeapTables, notes: Notes) -> None:
        self._tables = tables
        self._notes = notes
        self._kept: list[tuple[int, TracedHeap]] = []
        self._left_out = 0

    def add(self, heap: TracedHeap, when: int) -> None:
        """Copies the heap, which is about to enter its new image."""
        heap.execs += 1
        held = self._tables.level(heap.image).bytes + (heap.go.bytes if heap.go else 0)
        if not heap.is_followed:
            self._notes.add(
                f"{heap.process} called exec, which freed the {format_size(held)} that it held."
            )
        if not (held or heap.ranges.all) or _was_wrapper(heap, held, when):
            self._tables.forget_image(heap.image)
            return
        former = replace(heap, gate=None, links=[], children=0, ended_at=when)
        former.before_exec, former.not_scanned = heap.execs, "it called exec"
        self._kept.append((held, former))
        if len(self._kept) > _MAX_KEPT:
            smallest = min(range(len(self._kept)), key=lambda at: self._kept[at][0])
            self._tables.forget_image(self._kept.pop(smallest)[1].image)
            self._left_out += 1

    @property
    def heaps(self) -> list[TracedHeap]:
        return [heap for _, heap in self._kept]

    def notes(self) -> list[str]:
        execs = counted(self._left_out, "more exec")
        return [f"Less was held at {execs}, and is not listed."] * bool(self._left_out)


def _was_wrapper(heap: TracedHeap, held: int, when: int) -> bool:
    """A daemon that reloads itself execs its own file."""
    is_brief = when - heap.entered_at < _WRAPPER_NANOSECONDS and held < _WRAPPER_BYTES
    if not is_brief or (heap.execs == 1 and heap.attached_root is heap.process):
        return False
    with contextlib.suppress(OSError):
        return str(heap.process.executable()) != heap.program
    return True

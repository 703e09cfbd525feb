"""Any capture as weighted stacks, which is what pprof, `top` and flame graphs show."""

from dataclasses import dataclass

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.findings import Capture
from tracer.capture.heap import HeapCapture
from tracer.capture.rss import RssCapture
from tracer.capture.stacks import Frame
from tracer.render.text import printable

UNKNOWN_FRAME = Frame("[stack not recorded]", "", 0)


@dataclass(slots=True)
class Weighted:
    frames: tuple[Frame, ...]
    weight: int
    count: int
    lost: int = 0
    growing: int = 0


@dataclass(frozen=True)
class Profile:
    # "bytes", or what is counted.
    unit: str
    stacks: list[Weighted]


class Labels(dict[int, str]):
    """Each frame's whole name, by its identity."""

    def of(self, frames: tuple[Frame, ...]) -> list[str]:
        try:
            return list(map(self.__getitem__, map(id, frames)))
        except KeyError:
            self.update((id(frame), self.label(frame)) for frame in frames)
            return self.of(frames)

    def label(self, frame: Frame) -> str:
        return printable(frame.function or f"{frame.module}+{frame.call_offset:#x}")


def profile_of(capture: Capture) -> Profile:
    match capture:
        case HeapCapture() | RssCapture():
            stacks = [
                Weighted(
                    h.stack.frames or (UNKNOWN_FRAME,),
                    h.weight,
                    h.count,
                    h.lost_bytes or 0,
                    h.weight * (h.verdict == "growing"),
                )
                for h in capture.holders
            ]
            return Profile("bytes", stacks)
        case ForksCapture():
            unit, found = "crashes", [(each.stack, each.count) for each in capture.crashes]
        case SpinsCapture():
            unit, found = "spins", [(each.stack, 1) for each in capture.spins]
        case CallsCapture():
            unit, found = "calls", [(each.stack, 1) for each in capture.calls if each.stack]
    return Profile(unit, [Weighted(stack.frames or (UNKNOWN_FRAME,), n, n) for stack, n in found])

"""Any capture as weighted stacks, which is what pprof, `top` and flame graphs show."""

from dataclasses import dataclass

from tracer.capture.model.heap import HeapCapture, Verdict
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame
from tracer.render.text import printable

UNKNOWN_FRAME = Frame("[stack not recorded]", "", 0)


@dataclass(slots=True)
class Weighted:
    """One stack of a profile, with its weight in the profile's unit."""

    frames: tuple[Frame, ...]
    weight: int
    count: int
    lost: int = 0
    growing: int = 0


@dataclass(frozen=True)
class Profile:
    """A capture's stacks, weighted in one unit."""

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


def holders_profile(capture: HeapCapture | RssCapture) -> Profile:
    stacks = [
        Weighted(
            h.stack.frames or (UNKNOWN_FRAME,),
            h.weight,
            h.count,
            h.lost_bytes or 0,
            h.weight * (h.verdict == Verdict.GROWING),
        )
        for h in capture.holders
    ]
    return Profile("bytes", stacks)


def counted_profile(capture: Capture) -> Profile:
    """Weighs each of the capture's items by its `count`, or as 1 if it has none."""
    found = ((each.stack, getattr(each, "count", 1)) for each in capture.items if each.stack)
    return Profile(
        capture.stacks_member,
        [Weighted(stack.frames or (UNKNOWN_FRAME,), n, n) for stack, n in found],
    )

"""A call stack as lines of text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from tracer.capture.model.stacks import NOT_CODE, Cut, Frame, Stack
from tracer.render.text import WIDTH, clip, paragraph, printable
from tracer.units import counted

CUT_REASONS = {
    Cut.TOO_DEEP: "it is deeper than 128 frames",
    Cut.NO_UNWIND_INFO: "the last frame's code has no unwind information",
    Cut.UNSUPPORTED_UNWIND_INFO: "the last frame's unwind rule is one that memtrace cannot follow",
    Cut.UNREADABLE: "the stack's memory could not be read",
    Cut.NOT_CODE: "the next return address is not in any code; the stack may be damaged",
    Cut.GENERATED_CODE: "the last frame is generated (JIT) code, with no unwind information",
    Cut.STILL_LOADING: "a new library's unwind information was still being read",
    Cut.DROPPED: "there was no room to record it",
}
_LONGEST_CYCLE = 8
_MAX_PLACE_WIDTH = 44
_GO_IMPORT_PATH = re.compile(r"^([\w.~-]+/)+")
_INNERMOST_BRACKETS = (re.compile(r"(?<=\w)<[^<>]*>"), re.compile(r"(?<=[\w\1])\([^()]+\)"))


def frame_name(frame: Frame, width: int = 60) -> str:
    """A function's name, or `module+offset` where no symbol covers the address."""
    if frame.module == NOT_CODE:
        return f"{frame.offset:#x} (not code)"
    if frame.function is None:
        return f"{clip(frame.module, width - 12)}+{frame.call_offset:#x}"
    return _shorten(printable(frame.function), width)


def source_of(frame: Frame) -> str | None:
    if not frame.file:
        return None
    return PurePosixPath(frame.file).name + (f":{frame.line}" if frame.line else "")


def describe_frame(frame: Frame) -> str:
    """Returns a frame's name and place, for use in a sentence."""
    place = source_of(frame) or (frame.function and frame.module)
    return frame_name(frame) + (f" ({clip(place, _MAX_PLACE_WIDTH)})" if place else "")


def stack_lines(stack: Stack, indent: str, marks: Mapping[int, str] | None = None) -> list[str]:
    """Returns a line for each frame. `marks` holds a remark for some frames, by their index."""
    marks = marks or {}
    shown = list(_fold(stack.frames))
    places = {at: _place(stack.frames[at]) for at, _, _ in shown}
    for at, mark in marks.items():
        if at in places:
            places[at] += f"  <- {mark}"
    room = WIDTH - len(indent) - 2 - max(map(len, places.values()), default=0)
    names = {at: _name_with_offset(stack.frames[at], room) for at in places}
    width = max(map(len, names.values()), default=0)

    lines = []
    for at, cycle, repeats in shown:
        lines.append(f"{indent}{names[at]:{width}}  {places[at]}".rstrip())
        if repeats:
            subject = (
                "the frame above repeats" if cycle == 1 else f"the {cycle} frames above repeat"
            )
            lines.append(f"{indent}... {subject} {counted(repeats, 'more time')}")
    if stack.cut:
        lines += paragraph(f"... the stack is cut: {CUT_REASONS[stack.cut]}", indent)
    return lines


def _fold(frames: Sequence[Frame]) -> Iterator[tuple[int, int, int]]:
    """The index of each frame to show, with the length and repeats of a cycle that ends there."""
    at = 0
    while at < len(frames):
        cycle, repeats = 1, 0
        for length in range(1, _LONGEST_CYCLE + 1):
            count, pattern = 0, frames[at : at + length]
            while frames[at + (count + 1) * length : at + (count + 2) * length] == pattern:
                count += 1
            if count * length > max(1, repeats * cycle):
                cycle, repeats = length, count
        yield from ((each, 0, 0) for each in range(at, at + cycle - 1))
        yield at + cycle - 1, cycle, repeats
        at += cycle * (repeats + 1)


def _place(frame: Frame) -> str:
    source = source_of(frame)
    if frame.inlined:
        return f"{clip(source or frame.module, _MAX_PLACE_WIDTH - 10)} (inlined)"
    if source and len(source) + len(frame.module) + 4 <= _MAX_PLACE_WIDTH:
        return printable(f"{source} in {frame.module}")
    return clip(source or (frame.module if frame.function else ""), _MAX_PLACE_WIDTH)


def _name_with_offset(frame: Frame, width: int) -> str:
    if frame.line or frame.function_offset is None:
        return frame_name(frame, width)
    offset = f"+{frame.function_offset:#x}"
    return frame_name(frame, width - len(offset)) + offset


def _shorten(name: str, width: int) -> str:
    """Gives up an import path, then template arguments, then parameters, and only then the end."""
    if len(name) > width:
        name = _GO_IMPORT_PATH.sub("", name)
    for brackets, placeholder in zip(_INNERMOST_BRACKETS, "\1\2", strict=True):
        if len(name) + 4 * name.count("\1") > width:
            replaced = 1
            while replaced:
                name, replaced = brackets.subn(placeholder, name)
    return clip(name.replace("\1", "<...>").replace("\2", "(...)"), width)

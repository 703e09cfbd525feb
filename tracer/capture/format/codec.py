"""Between a capture's dataclasses and plain JSON values, with every value checked on the way in.

Frames and stacks are stored once, in two tables, and referred to by index. A member that has its
default value is left out, so a member that is added later needs no new format.
"""

import dataclasses
import enum
import itertools
import math
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from tracer.capture.model.stacks import Cut, Frame, Stack

Convert = Callable[[Any], Any]
_MAX_STACK_FRAMES = 8192
_LARGEST, _MAX_LINE = 2**64, 2**63
_INDEX = {int}
_SCALARS = {int, float, str, bool, types.NoneType}


class Malformed(Exception):
    """The only sign of a damaged file. Any other exception is a bug."""


class Table(dict[Any, Any]):
    """Entries that a file refers to by number or name."""

    def __missing__(self, key: Any) -> Any:
        raise Malformed(f"it lacks {key!r}")


def _optional(kind: Any) -> Any:
    """Returns X if the type is `X | None`."""
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else None


class Encoder:
    """Turns a capture into JSON values. Each frame and stack is stored once."""

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.stacks: list[Any] = []
        # By identity: equal frames and stacks are nearly always one object, and hashing is slow.
        self._numbers: dict[int, int] = {}
        self._converters: dict[Any, Convert | None] = {Frame: self._frame, Stack: self._stack}
        self._frame_fields = self._object(Frame)

    def encode(self, value: Any) -> Any:
        return self._object(type(value))(value)

    def _converter(self, kind: Any) -> Convert | None:
        """Returns the function that encodes this type, or None if JSON takes the value as it is."""
        if kind not in self._converters:
            converter = None
            if inner := _optional(kind):
                converter = self._converter(inner)
            elif dataclasses.is_dataclass(kind):
                converter = self._object(kind)
            elif typing.get_origin(kind) is tuple and (
                item := self._converter(typing.get_args(kind)[0])
            ):
                converter = lambda values: list(map(item, values))  # noqa: E731
            self._converters[kind] = converter
        return self._converters[kind]

    def _object(self, kind: Any) -> Convert:
        fields = [(f.name, f.default, self._converter(f.type)) for f in dataclasses.fields(kind)]
        return lambda value: {
            name: convert(member) if convert and member is not None else member
            for name, default, convert in fields
            if (member := getattr(value, name)) is not default
        }

    def _frame(self, frame: Frame) -> int:
        if id(frame) not in self._numbers:
            self._numbers[id(frame)] = len(self.frames)
            self.frames.append(self._frame_fields(frame))
        return self._numbers[id(frame)]

    def _stack(self, stack: Stack) -> int:
        if id(stack) not in self._numbers:
            self._numbers[id(stack)] = len(self.stacks)
            try:
                frames = list(map(self._numbers.__getitem__, map(id, stack.frames)))
            except KeyError:
                frames = list(map(self._frame, stack.frames))
            self.stacks.append({"frames": frames} | ({"cut": stack.cut.value} if stack.cut else {}))
        return self._numbers[id(stack)]


def frames_in(value: Any) -> Iterable[Frame]:
    """Each frame of a capture, once."""
    stacks: dict[int, Stack] = {}
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), Stack):
            stacks[id(each)] = each
        elif isinstance(each, tuple):
            pending += each
        elif type(each) not in _SCALARS:
            pending += (getattr(each, name) for name in getattr(each, "__dataclass_fields__", ()))
    frames = list(itertools.chain.from_iterable(each.frames for each in stacks.values()))
    return dict(zip(map(id, frames), frames, strict=True)).values()


class Decoder:
    """`rename` may give each frame better names, and the inlined frames that go with them."""

    def __init__(
        self,
        frames: Any,
        stacks: Any,
        rename: Callable[[list[Frame]], dict[int, tuple[Frame, ...]]],
    ) -> None:
        self._converters: dict[Any, Convert] = {}
        plain = list(map(self._object(Frame), _checked(frames, list)))
        if not all(each.offset >= 0 and 0 <= (each.line or 0) < _MAX_LINE for each in plain):
            raise Malformed("a frame's offset or line is out of range")
        self._frames = Table(enumerate(plain))
        self._renamed = rename(plain)
        self._frames |= {index: chain[-1] for index, chain in self._renamed.items()}
        self._stacks = Table(enumerate(map(self._stack, _checked(stacks, list))))
        self._converters |= {
            Frame: lambda index: self._frames[_checked(index, int)],
            Stack: lambda index: self._stacks[_checked(index, int)],
        }

    def decode(self, kind: Any, value: Any) -> Any:
        return self._converter(kind)(value)

    def _stack(self, value: Any) -> Stack:
        indexes = member(value, "frames", list)
        if not _INDEX.issuperset(map(type, indexes)):
            raise Malformed("a stack has something else than frames")
        if len(indexes) > _MAX_STACK_FRAMES:
            raise Malformed(f"a stack has {len(indexes)} frames")
        if self._renamed:
            frames = tuple(
                f for at in indexes for f in self._renamed.get(at) or (self._frames[at],)
            )
        else:
            frames = tuple(map(self._frames.__getitem__, indexes))
        return Stack(frames, self.decode(Cut, value["cut"]) if "cut" in value else None)

    def _converter(self, kind: Any) -> Convert:
        if kind not in self._converters:
            self._converters[kind] = self._new_converter(kind)
        return self._converters[kind]

    def _new_converter(self, kind: Any) -> Convert:
        if inner := _optional(kind):
            present = self._converter(inner)
            return lambda value: None if value is None else present(value)
        if dataclasses.is_dataclass(kind):
            return self._object(kind)
        if typing.get_origin(kind) is tuple:
            item = self._converter(typing.get_args(kind)[0])
            return lambda values: tuple(map(item, _checked(values, list)))
        if issubclass(kind, enum.Enum):
            members = Table((each.value, each) for each in kind)
            return lambda value: members[_checked(value, str)]
        return {int: _integer, float: _number}.get(kind) or (lambda value: _checked(value, kind))

    def _object(self, kind: Any) -> Convert:
        fields = {field.name: self._converter(field.type) for field in dataclasses.fields(kind)}
        required = {f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING}

        def convert(value: Any) -> Any:
            if not _checked(value, dict).keys() >= required:
                raise Malformed(f"it lacks {min(required - value.keys())!r}")
            return kind(
                **{name: fields[name](each) for name, each in value.items() if name in fields}
            )

        return convert


def member(value: Any, name: str, kind: type) -> Any:
    """Returns a member of a JSON object, after checking its type."""
    if name not in _checked(value, dict):
        raise Malformed(f"it lacks {name!r}")
    return _checked(value[name], kind)


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise Malformed(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def _integer(value: Any) -> Any:
    if type(value) is not int or not -_LARGEST < value < _LARGEST:
        raise Malformed("a whole number is missing or out of range")
    return value


def _number(value: Any) -> Any:
    if type(value) not in (int, float) or not abs(value) < _LARGEST or math.isnan(value):
        raise Malformed("a number is missing or out of range")
    return value

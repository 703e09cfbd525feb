"""A pprof heap profile as a capture: the binary form, or one of those in text."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from tracer.capture.format.codec import Malformed, Table
from tracer.capture.format.pprof_schema import profile_class
from tracer.capture.format.text_profile import is_text_profile, text_holders
from tracer.capture.model.heap import (
    AllocatorInfo,
    AllocatorKind,
    HeapActivity,
    HeapCapture,
    Holder,
    Source,
)
from tracer.capture.model.processes import ProcessInfo
from tracer.capture.model.run import Host, Run
from tracer.capture.model.stacks import Frame, Language, Stack

_MAX_FRAMES = 50_000_000


class NotAProfile(Exception):
    """The file is in none of pprof's formats."""


def from_pprof(content: bytes, name: str) -> HeapCapture:
    from google.protobuf.message import DecodeError

    started = duration = 0.0
    if is_text_profile(content):
        holders = list(text_holders(content, name))
    else:
        try:
            profile = profile_class().FromString(content)
        except DecodeError:
            raise NotAProfile from None
        holders = list(_binary_holders(profile, name))
        started, duration = profile.time_nanos / 1e9, profile.duration_nanos / 1e9
    run = Run(started, duration, Host("", "", ""), (ProcessInfo(0, name),))
    return HeapCapture(
        run,
        tuple(_merged(holders)),
        (HeapActivity(0, (AllocatorInfo(AllocatorKind.IMPORTED_PROFILE),), None, None, 0),),
    )


def _merged(holders: Iterable[Holder]) -> Iterator[Holder]:
    """Adds up the holders that have the same stack.

    Go has a sample for each size that a stack allocates.
    """
    groups: dict[tuple[int, ...], list[Holder]] = {}
    for holder in holders:
        groups.setdefault(tuple(map(id, holder.stack.frames)), []).append(holder)
    for group in groups.values():
        size, count = sum(each.bytes for each in group), sum(each.count for each in group)
        if size or count:
            yield Holder(0, group[0].stack, size, count, source=group[0].source)


def _binary_holders(profile: Any, name: str) -> Iterator[Holder]:
    strings = Table(enumerate(profile.string_table))
    if not all(type(each) is str for each in strings.values()):
        raise Malformed("a name in it is not text")
    if not profile.sample_type or strings.get(0) != "":
        raise NotAProfile
    kinds = [strings[each.type] for each in profile.sample_type]
    # So pprof names them in a profile that it has converted from text.
    kinds = ["inuse_objects", "inuse_space"] if kinds == ["objects", "space"] else kinds
    if "inuse_space" not in kinds or "inuse_objects" not in kinds:
        raise NotAProfile(f"a pprof profile of {', '.join(kinds)}, and not of the heap")
    modules = {each.id: PurePosixPath(strings[each.filename]).name for each in profile.mapping}
    functions = Table((e.id, (strings[e.name], strings[e.filename])) for e in profile.function)
    locations = Table()
    for location in profile.location:
        module, last = modules.get(location.mapping_id) or name, len(location.line) - 1
        frames = [
            Frame(
                function,
                module,
                location.address,
                file or None,
                line.line or None,
                at < last,
                exact=True,
                language=Language.GO if file.endswith(".go") else Language.NATIVE,
            )
            for at, line in enumerate(location.line)
            for function, file in [functions[line.function_id]]
        ]
        locations[location.id] = frames or [Frame(None, module, location.address, exact=True)]
    size_at, count_at, budget = (
        kinds.index("inuse_space"),
        kinds.index("inuse_objects"),
        _MAX_FRAMES,
    )
    for sample in profile.sample:
        budget -= sum(len(locations[at]) for at in sample.location_id)
        if budget < 0:
            raise Malformed("it has over 50 million frames")
        if len(sample.value) != len(kinds):
            raise Malformed("a sample lacks some of its values")
        stack = Stack(tuple(frame for at in sample.location_id for frame in locations[at]))
        yield Holder(0, stack, sample.value[size_at], sample.value[count_at], source=Source.GO)

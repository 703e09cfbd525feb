"""A profile in the format that `go tool pprof` opens."""

import gzip
from collections import defaultdict
from itertools import count

from tracer.capture.format.pprof_schema import profile_class
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Frame
from tracer.render.profile import Labels, Profile
from tracer.render.text import printable

_HEAP_COLUMNS = (("inuse_objects", "count"), ("lost_space", "bytes"), ("inuse_space", "bytes"))


def pprof_bytes(profile: Profile, run: Run) -> bytes:
    message = profile_class()(
        time_nanos=int(run.started * 1e9), duration_nanos=int(run.duration * 1e9)
    )
    strings: dict[str, int] = defaultdict(count().__next__)
    strings[""]
    mappings: dict[tuple[str, str], int] = defaultdict(count(1).__next__)
    functions: dict[tuple[str, str], int] = defaultdict(count(1).__next__)
    locations: dict[int, int] = {}
    labels = Labels()

    def add_location(frame: Frame) -> None:
        locations[id(frame)] = number = len(locations) + 1
        mapping = mappings[printable(frame.module), printable(frame.build_id or "")]
        function = functions[labels.label(frame), printable(frame.file or "")]
        location = message.location.add(id=number, mapping_id=mapping, address=frame.call_offset)
        location.line.add(function_id=function, line=frame.line or 0)

    is_heap = profile.unit == "bytes"
    for kind, unit in _HEAP_COLUMNS if is_heap else [(profile.unit, "count")]:
        message.sample_type.add(type=strings[kind], unit=strings[unit])
    for stack in profile.stacks:
        try:
            path = list(map(locations.__getitem__, map(id, stack.frames)))
        except KeyError:
            for frame in stack.frames:
                if id(frame) not in locations:
                    add_location(frame)
            path = list(map(locations.__getitem__, map(id, stack.frames)))
        values = (stack.count, stack.lost, stack.weight) if is_heap else (stack.weight,)
        message.sample.add(location_id=path, value=values)
    for (module, build_id), number in mappings.items():
        message.mapping.add(
            id=number, filename=strings[module], build_id=strings[build_id], has_functions=True
        )
    for (name, file), number in functions.items():
        message.function.add(id=number, name=strings[name], filename=strings[file])
    message.string_table.extend(strings)
    return gzip.compress(message.SerializeToString(), compresslevel=3)

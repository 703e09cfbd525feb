"""What makes a function in one build the same as a function in another."""

import re
from collections import defaultdict
from collections.abc import Iterable

from tracer.analysis.callers import is_wrapper
from tracer.analysis.function_names import plain_name
from tracer.capture.model.stacks import Frame

_LIBRARY_VERSION = re.compile(r"(-[\d.]+)?\.so[\d.]*$")


def frame_keys(old: Iterable[Frame], new: Iterable[Frame]) -> dict[int, str]:
    """A key for each frame, by its identity. It is empty for a frame that is left out of matching.

    Those are the wrappers and the C library, whose frames depend on the host's debug symbols.
    """
    sides = [list(old), list(new)]
    shared_builds = set.intersection(*({frame.build_id for frame in side} for side in sides)) - {
        None
    }
    frames = [frame for side in sides for frame in side]
    names = {
        function: plain_name(function) for function in {f.function for f in frames} if function
    }
    # An inlined function with internal linkage has only the last part of its name.
    qualified = defaultdict(set)
    for name in names.values():
        qualified[name.rpartition("::")[2]].add(name)

    def key(frame: Frame) -> str:
        if is_wrapper(frame):
            return ""
        if not frame.function:
            place = f"+{frame.call_offset:#x}" if frame.build_id in shared_builds else ""
            return _LIBRARY_VERSION.sub("", frame.module) + place
        name = names[frame.function]
        fuller = qualified[name] - {name} if frame.inlined else set()
        return fuller.pop() if len(fuller) == 1 else name

    return {id(frame): key(frame) for frame in frames}

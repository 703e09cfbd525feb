"""Finishes a walk later: the kernel's unwinder runs again, on a copy of the stack."""

import bisect
import ctypes
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tracer.abi import const, struct
from tracer.recording.channel import KernelChannel

_NO_ADDRESS = 2**64 - 1


class Replayer:
    """Finishes the walks that stopped in a file whose table was not yet loaded."""

    def __init__(self, kernel: KernelChannel) -> None:
        self._kernel = kernel
        self._key = ctypes.c_uint32(kernel.describe(Path("/proc/thread-self")).global_tid)

    def finish(
        self,
        stack: Any,
        pages: Mapping[int, bytes],
        mappings: Sequence[Any],
        module_number: Callable[[Any], int],
    ) -> Any:
        """Takes a struct stack_event on from its cursor. `mappings` hold code, and are sorted."""
        first = min(pages, default=0)
        content = b"".join(pages[address] for address in sorted(pages))
        # The unwinder reads up to the end of a page, and an anonymous mapping is aligned too.
        with mmap.mmap(-1, len(content) or mmap.PAGESIZE) as copy:
            copy.write(content)
            walk = struct.walk(
                stack=stack,
                trampoline=_NO_ADDRESS,
                is_replay=True,
                copy_start=first,
                copy_size=len(content),
                copy_shift=ctypes.addressof(ctypes.c_char.from_buffer(copy)) - first,
            )
            walk.stack.end = const.END_UNKNOWN_MODULE
            while walk.stack.end == const.END_UNKNOWN_MODULE:
                walk.span = _span(walk.stack.cursor, mappings, module_number)
                self._kernel.maps["walks"].set(self._key, walk)
                self._kernel.programs.run("walk_frames")
                walk = self._kernel.maps["walks"].get(self._key, struct.walk)
        return walk.stack


def _span(cursor: Any, mappings: Sequence[Any], module_number: Callable[[Any], int]) -> Any:
    address = (cursor.pc - 1 + cursor.exact) % 2**64
    index = bisect.bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
    if index < 0 or address >= mappings[index].end:
        return struct.span(address, 1, address & const.FRAME_OFFSET_MASK)
    mapping = mappings[index]
    number = module_number(mapping)
    offset = mapping.offset if number >= const.MODULE_FIRST_FILE else mapping.start
    frame = number << const.FRAME_MODULE_SHIFT | offset & const.FRAME_OFFSET_MASK
    return struct.span(mapping.start, mapping.end - mapping.start, frame)

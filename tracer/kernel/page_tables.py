"""Where a process has page tables, for a kernel that cannot list the pages in use."""

import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from tracer.abi import struct
from tracer.kernel.programs import Programs
from tracer.kernel.symbols import kernel_addresses
from tracer.target.memory import Span

STEP_BYTES = 2**30


def populated_spans(folder: Path, start: int, end: int) -> Iterator[Span]:
    """The parts that may have pages. That is all of it if the kernel hides its symbols."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while start < end:
            empty_bits = _programs().run("ask_emptiness", descriptor, start)
            following = min(end, (start | (2**empty_bits if empty_bits else STEP_BYTES) - 1) + 1)
            if not empty_bits:
                yield start, following
            start = following
    finally:
        os.close(descriptor)


@functools.cache
def _programs() -> Programs:
    programs, key = Programs(["page_tables.c"]), ctypes.c_uint32(0)
    names = (name for name, _ in struct.page_table_symbols._fields_)
    symbols = struct.page_table_symbols(**kernel_addresses(names))
    programs.maps["page_table_symbols"].set(key, symbols)
    # Under some hypervisors, the tables hold addresses of another kind.
    own = os.open("/proc/self", os.O_RDONLY | os.O_DIRECTORY)
    if any(programs.run("ask_emptiness", own, at) for at in (id(None), ctypes.addressof(symbols))):
        programs.maps["page_table_symbols"].set(key, struct.page_table_symbols())
    os.close(own)
    return programs

"""Where a process has page tables, for a kernel that cannot list the pages in use."""

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path

from tracer.abi import struct
from tracer.arch.cpu import PAGE_TABLE_SYMBOLS
from tracer.arrays import Span
from tracer.kernel.programs import Programs
from tracer.kernel.requirements import can_trace
from tracer.kernel.symbols import kernel_addresses

STEP_BYTES = 2**30


def populated_spans(folder: Path, start: int, end: int) -> Iterator[Span]:
    """The parts that may have pages. That is all of it with no BPF, or no kernel symbols."""
    while start < end:
        programs = _programs()
        empty_bits = programs.query("query_emptiness", folder, start) if programs else 0
        following = min(end, (start | (2**empty_bits if empty_bits else STEP_BYTES) - 1) + 1)
        if not empty_bits:
            yield start, following
        start = following


@functools.cache
def _programs() -> Programs | None:
    if not can_trace():
        return None
    programs, key = Programs(["memory/page_tables.c"]), ctypes.c_uint32(0)
    found = kernel_addresses(PAGE_TABLE_SYMBOLS)
    symbols = struct.page_table_symbols(tuple(found.get(name, 0) for name in PAGE_TABLE_SYMBOLS))
    programs.maps["page_table_symbols"].set(key, symbols)
    # Under some hypervisors, the tables hold addresses of another kind.
    own = Path("/proc/self")
    if any(
        programs.query("query_emptiness", own, at) for at in (id(None), ctypes.addressof(symbols))
    ):
        programs.maps["page_table_symbols"].set(key, struct.page_table_symbols())
    return programs

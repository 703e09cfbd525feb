"""The bpf and perf_event_open system calls."""

import ctypes
import enum
import os
import struct

from tracer.libc import system_call
from tracer.target.call_numbers import SYSTEM_CALLS

_PERF_FLAG_FD_CLOEXEC = 8
_PERF_ATTRIBUTE_BYTES = 112
_ATTACH_PERF_EVENT = 41


class Command(enum.IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    PROG_LOAD = 5
    PROG_TEST_RUN = 10
    OBJ_GET_INFO_BY_FD = 15
    RAW_TRACEPOINT_OPEN = 17
    MAP_LOOKUP_BATCH = 24
    MAP_DELETE_BATCH = 27
    LINK_CREATE = 28


def attributes(layout: str, *values: int | bytes) -> bytearray:
    """Packs the start of a union bpf_attr. The kernel takes the rest as zero."""
    return bytearray(struct.pack(f"={layout}", *values))


def bpf(command: Command, request: bytearray) -> int:
    """The kernel writes some commands' results back into `request`."""
    view = (ctypes.c_char * len(request)).from_buffer(request)
    return system_call(SYSTEM_CALLS["bpf"], command, ctypes.addressof(view), len(request))


def perf_event_open(
    tid: int, source: int, config: int, *, period: int = 0, path: int = 0, offset: int = 0
) -> int:
    """Opens an event of one thread. It is not inherited: a uprobe that is breaks the next fork."""
    fields = (source, _PERF_ATTRIBUTE_BYTES, config, period, path, offset)
    event = ctypes.create_string_buffer(struct.pack("=IIQQ32xQQ", *fields), _PERF_ATTRIBUTE_BYTES)
    return system_call(
        SYSTEM_CALLS["perf_event_open"], ctypes.addressof(event), tid, -1, -1, _PERF_FLAG_FD_CLOEXEC
    )


def link_perf_event(program: int, event: int, cookie: int = 0) -> int:
    """Runs the program at each event. The link takes the event over from the caller."""
    try:
        request = attributes("III4xQ", program, event, _ATTACH_PERF_EVENT, cookie)
        return bpf(Command.LINK_CREATE, request)
    finally:
        os.close(event)

"""The bpf and perf_event_open system calls."""

import ctypes
import enum
import os
from typing import Any

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.kernel.uapi import PerfEventAttributes, PerfEventLink
from tracer.libc import system_call

_PERF_FLAG_FD_CLOEXEC = 8
_ATTACH_PERF_EVENT = 41


class Command(enum.IntEnum):
    """The members of enum bpf_cmd that memtrace uses."""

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


def bpf(command: Command, request: Any) -> int:
    """Takes a member of union bpf_attr, into which the kernel writes some commands' results."""
    return system_call(
        SYSTEM_CALLS["bpf"], command, ctypes.addressof(request), ctypes.sizeof(request)
    )


def perf_event_open(
    tid: int, source: int, config: int, *, period: int = 0, path: int = 0, offset: int = 0
) -> int:
    """Opens an event of one thread. It is not inherited: a uprobe that is breaks the next fork."""
    event = PerfEventAttributes(
        source,
        ctypes.sizeof(PerfEventAttributes),
        config,
        period,
        uprobe_path=path,
        probe_offset=offset,
    )
    return system_call(
        SYSTEM_CALLS["perf_event_open"], ctypes.addressof(event), tid, -1, -1, _PERF_FLAG_FD_CLOEXEC
    )


def link_perf_event(program: int, event: int, cookie: int = 0) -> int:
    """Runs the program at each event. The link takes the event over from the caller."""
    try:
        request = PerfEventLink(program, event, _ATTACH_PERF_EVENT, perf_event=(cookie,))
        return bpf(Command.LINK_CREATE, request)
    finally:
        os.close(event)

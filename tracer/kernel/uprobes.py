"""Attaching uprobes to one process, in either of the kernel's two ways.

A uprobe_multi link carries many probes and detaches at once, but needs Linux 6.10 and a live
main thread. A perf event works on every kernel, and falls silent when its thread exits.
"""

import ctypes
import errno
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tracer.kernel.bpf import Command, bpf, link_perf_event, perf_event_open
from tracer.kernel.programs import MULTI_UPROBE, PERF_UPROBE, Programs
from tracer.kernel.requirements import UPROBE_SOURCE
from tracer.kernel.uapi import UprobeMulti, UprobeMultiLink

_MAX_CLOSING_THREADS = 32


@dataclass(frozen=True)
class Uprobe:
    """A place in a file to probe, and the value that the BPF program gets there."""

    offset: int
    cookie: int = 0


def attach_uprobes(
    programs: Programs, name: str, file: int, probes: Sequence[Uprobe], *, pid: int, tid: int
) -> list[int]:
    """Probes the open `file` in the process `pid`, for as long as its thread `tid` lives.

    Returns descriptors for `detach_uprobes`.
    """
    path = ctypes.create_string_buffer(f"/proc/self/fd/{file}".encode())
    links: list[int] = []
    if outlast_thread(programs, pid=pid, tid=tid):
        program = programs.load(name, MULTI_UPROBE)
        return [_link_many(program, ctypes.addressof(path), probes, pid)]
    source = int((UPROBE_SOURCE / "type").read_text())
    program = programs.load(name, PERF_UPROBE)
    try:
        for probe in probes:
            place = {"path": ctypes.addressof(path), "offset": probe.offset}
            event = perf_event_open(tid, source, 0, **place)
            links.append(link_perf_event(program, event, probe.cookie))
    except OSError:
        detach_uprobes(links)
        raise
    return links


def outlast_thread(programs: Programs, *, pid: int, tid: int) -> bool:
    """Whether the probes would be a uprobe_multi link, which fires after `tid` has exited too."""
    return tid == pid and _has_multi_links(programs.load("on_hit", MULTI_UPROBE))


def detach_uprobes(links: Sequence[int]) -> None:
    """Each close waits for an RCU grace period, so they wait together."""
    with ThreadPoolExecutor(_MAX_CLOSING_THREADS) as pool:
        list(pool.map(os.close, links))


def _has_multi_links(program: int) -> bool:
    """Whether uprobe_multi links exist and fire in every thread of a process.

    A folder cannot be probed, so neither attempt attaches anything. The change that fixed the
    thread filter also began to refuse a negative pid, before it looks at the path.
    """
    folder = ctypes.create_string_buffer(b"/")
    errors = []
    for pid in (os.getpid(), -1):
        try:
            _link_many(program, ctypes.addressof(folder), [Uprobe(0)], pid)
        except OSError as error:
            errors.append(error.errno)
    return errors == [errno.EBADF, errno.EINVAL]


def _link_many(program: int, path: int, probes: Sequence[Uprobe], pid: int) -> int:
    offsets = (ctypes.c_uint64 * len(probes))(*(probe.offset for probe in probes))
    cookies = (ctypes.c_uint64 * len(probes))(*(probe.cookie for probe in probes))
    places = UprobeMulti(
        path, ctypes.addressof(offsets), cookies=ctypes.addressof(cookies), cnt=len(probes), pid=pid
    )
    request = UprobeMultiLink(program, attach_type=MULTI_UPROBE.attach_type, uprobe_multi=places)
    return bpf(Command.LINK_CREATE, request)

"""Experiments on memtrace's own process: what a probe costs here."""

import contextlib
import ctypes
import json
import mmap
import os
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from tracer.arch.cpu import EMULATED_FUNCTION, STEPPED_FUNCTION, SYSTEM_CALLS
from tracer.cache import cached
from tracer.errors import MemtraceError
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes
from tracer.libc import libc, memfd_create, system_call

_CALLS, _ROUNDS = 200, 5
# One function for each experiment, so that all probes attach and detach together.
_UNPROBED, _EMULATED, _STEPPED = range(0, 48, 16)


@dataclass(frozen=True)
class TrapCosts:
    """Nanoseconds that one hit takes from the target."""

    emulated: float
    stepped: float


def trap_costs(programs: Programs) -> TrapCosts:
    """Returns what a probe costs on this host. It is measured once after each boot."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    costs = cached("hits", boot, lambda: json.dumps(astuple(measure_traps(programs))).encode())
    return TrapCosts(*json.loads(costs))


def measure_traps(programs: Programs) -> TrapCosts:
    with _probed_functions(programs) as base:
        unprobed, emulated, stepped = (
            _time_calls(base + offset) for offset in (_UNPROBED, _EMULATED, _STEPPED)
        )
    if not programs.maps["hits"].get(ctypes.c_uint32(0), ctypes.c_uint64).value:
        raise MemtraceError(
            "A probe was attached, but the kernel never ran it.",
            "A sandbox such as gVisor only pretends to support BPF. Run memtrace on the host.",
        )
    return TrapCosts(emulated - unprobed, stepped - unprobed)


@contextlib.contextmanager
def _functions() -> Iterator[tuple[int, int]]:
    """Yields a file of small functions, and the address that it is mapped at."""
    functions = (EMULATED_FUNCTION, EMULATED_FUNCTION, STEPPED_FUNCTION)
    with os.fdopen(memfd_create("memtrace-calibration"), "wb", 0) as file:
        size = file.write(b"".join(code.ljust(16, b"\0") for code in functions))
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        base = system_call(
            SYSTEM_CALLS["mmap"], 0, size, protection, mmap.MAP_PRIVATE, file.fileno()
        )
        try:
            yield file.fileno(), base
        finally:
            system_call(SYSTEM_CALLS["munmap"], base, size)


@contextlib.contextmanager
def _probed_functions(programs: Programs) -> Iterator[int]:
    with _functions() as (file, base):
        own = {"pid": os.getpid(), "tid": os.getpid()}
        entries = [Uprobe(offset) for offset in (_EMULATED, _STEPPED)]
        links = attach_uprobes(programs, "on_hit", file, entries, **own)
        try:
            yield base
        finally:
            detach_uprobes(links)


def _time_calls(function: int) -> float:
    """Times calls of a function.

    lfind calls its comparison once for each element, with no Python in between.
    """
    count, fastest = ctypes.c_size_t(_CALLS), float("inf")
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        libc.lfind(None, None, ctypes.byref(count), ctypes.c_size_t(0), ctypes.c_void_p(function))
        fastest = min(fastest, time.perf_counter_ns() - start)
    return fastest / _CALLS

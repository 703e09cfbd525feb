"""Experiments on memtrace's own process: what a probe costs here, and whether it is safe."""

import contextlib
import ctypes
import json
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from tracer.cache import cached
from tracer.errors import MemtraceError
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes
from tracer.libc import libc, memfd_create, system_call
from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.x86_64 import EMULATED_FUNCTION, STEPPED_FUNCTION

_CALLS, _ROUNDS = 200, 5
# One function for each experiment, so that all probes attach and detach together.
_UNPROBED, _EMULATED, _STEPPED, _RETURNING = range(0, 64, 16)


@dataclass(frozen=True)
class TrapCosts:
    """Nanoseconds that one hit takes from the target."""

    emulated: float
    stepped: float
    on_return: float


def trap_costs(programs: Programs) -> TrapCosts:
    return TrapCosts(*json.loads(_once_a_boot("traps", lambda: astuple(measure_traps(programs)))))


def measure_traps(programs: Programs) -> TrapCosts:
    with _probed_functions(programs) as base:
        unprobed, emulated, stepped, returning = (
            _time_calls(base + offset) for offset in (_UNPROBED, _EMULATED, _STEPPED, _RETURNING)
        )
    if not programs.maps["hits"].get(ctypes.c_uint32(0), ctypes.c_uint64).value:
        raise MemtraceError(
            "A probe was attached, but the kernel never ran it.",
            "A sandbox such as gVisor only pretends to support BPF. Run memtrace on the host.",
        )
    return TrapCosts(emulated - unprobed, stepped - unprobed, max(0, returning - emulated))


def return_probes_pass_seccomp(programs: Programs) -> bool:
    """From Linux 6.11 a return probe makes a system call, which early releases let seccomp deny."""
    return bool(json.loads(_once_a_boot("seccomp", lambda: _survives_filter(programs))))


def _once_a_boot(kind: str, measure: Callable[[], object]) -> bytes:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return cached(kind, boot, lambda: json.dumps(measure()).encode())


@contextlib.contextmanager
def _functions() -> Iterator[tuple[int, int]]:
    """Yields a file of small functions, and the address that it is mapped at."""
    functions = (EMULATED_FUNCTION, EMULATED_FUNCTION, STEPPED_FUNCTION, EMULATED_FUNCTION)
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
        entries = [Uprobe(offset) for offset in (_EMULATED, _STEPPED, _RETURNING)]
        links = attach_uprobes(programs, "on_hit", file, entries, on_return=False, **own)
        try:
            links += attach_uprobes(programs, "on_hit", file, entries[2:], on_return=True, **own)
            yield base
        finally:
            detach_uprobes(links)


def _time_calls(function: int) -> float:
    """lfind calls its comparison once for each element, with no Python in between."""
    count, fastest = ctypes.c_size_t(_CALLS), float("inf")
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        libc.lfind(None, None, ctypes.byref(count), ctypes.c_size_t(0), ctypes.c_void_p(function))
        fastest = min(fastest, time.perf_counter_ns() - start)
    return fastest / _CALLS


def _survives_filter(programs: Programs) -> bool:
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    deny, allow = 0x00050001, 0x7FFF0000
    rules = (load_number, 0, 0, 0, jump_if_equal, 0, 1, SYSTEM_CALLS["uretprobe"])
    code = ctypes.create_string_buffer(
        struct.pack("HBBI" * 4, *rules, give, 0, 0, deny, give, 0, 0, allow)
    )
    seccomp_filter = ctypes.create_string_buffer(struct.pack("HP", 4, ctypes.addressof(code)))
    set_seccomp, filter_mode, set_dumpable = 22, 2, 4
    go_read, go_write = os.pipe()
    with _functions() as (file, base):
        pid = os.fork()
        if pid == 0:
            try:
                os.close(go_write)
                os.read(go_read, 1)
                prctl = SYSTEM_CALLS["prctl"]
                system_call(prctl, set_dumpable, 0)
                system_call(prctl, set_seccomp, filter_mode, ctypes.addressof(seccomp_filter))
                _time_calls(base + _RETURNING)
                os._exit(0)
            finally:
                os._exit(1)
        os.close(go_read)
        try:
            probes = [Uprobe(_RETURNING)]
            links = attach_uprobes(
                programs, "on_hit", file, probes, pid=pid, tid=pid, on_return=True
            )
        finally:
            os.close(go_write)
            status = os.waitpid(pid, 0)[1]
    detach_uprobes(links)
    return status == 0

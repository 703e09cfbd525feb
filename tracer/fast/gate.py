"""The gate in one process: mapping it or finding it again, and opening and closing it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Sequence

import numpy as np

from tracer.allocators.functions import OPERATORS, Signature
from tracer.allocators.search import GLIBC, Allocator
from tracer.binary.probe_sites import ARGUMENT_REGISTERS
from tracer.capture.sampling import DISTANCES, sample_distances
from tracer.errors import MemtraceError
from tracer.fast.assembler import assemble
from tracer.fast.injection import USE_SAMPLE, Injector
from tracer.fast.slots import Route, Slots
from tracer.target.loader import loaded_objects
from tracer.target.mappings import read_mappings
from tracer.target.memory import LiveMemory, touched_pages
from tracer.target.process import Process, Stat, any_thread_has, is_confined
from tracer.target.ptrace import Tracee

_NAME = "/memfd:memtrace-gate"
_SHARD_BITS, _BUCKET_BITS, _CODE_BYTES = 8, 14, 2**15
_SHARDS, _BUCKETS = 1 << _SHARD_BITS, 1 << _BUCKET_BITS
_SYMBOLS = {
    "CODE_BYTES": _CODE_BYTES,
    "DISTANCES": DISTANCES,
    "DISTANCE_BITS": DISTANCES.bit_length() - 1,
    "SHARDS": _SHARDS,
    "SHARD_BITS": _SHARD_BITS,
    "BUCKETS": _BUCKETS,
    "BUCKET_BITS": _BUCKET_BITS,
}
_SUPPORTED = (GLIBC, "jemalloc", "tcmalloc", "mimalloc")
_RECHECK_SECONDS = 0.25


class Gate:
    def __init__(
        self, process: Process, allocators: Sequence[Allocator], rate: int, held: Tracee | None
    ) -> None:
        """Refuses before it touches anything. `held` is a thread that memtrace holds already."""
        self._process = process
        self._main = main = _check(process, allocators, held)
        # Each distinct function, by its address, with its names.
        self.functions = _gated_functions(allocators)
        self.code = assemble("gate.s", _SYMBOLS, self._source_lines())
        self.pause_seconds = 0.0
        # How many samples found their bucket of the gate's filter full.
        self.overflows = 0
        with contextlib.ExitStack() as descriptors:
            descriptors.callback(os.close, _lock(process))
            self._base, self.file = self._find() or self._map(held)
            descriptors.callback(os.close, self.file)
            self._prepare(main, rate)
            self._descriptors = descriptors.pop_all()
        self._next_check = 0.0
        # A block that is older may have been freed by a library that did not use the gate yet.
        self.complete_since = 0

    def _prepare(self, main: Allocator, rate: int) -> None:
        process = self._process
        labels = self.code.labels
        process.write(
            self._base + labels["distances"],
            sample_distances(rate).tobytes() + bytes(64 * _SHARDS + 8),
        )
        routes = {
            name: Route(real, self._base + labels[f"entry_{index}"], how.returns)
            for index, (real, (how, names)) in enumerate(self.functions.items())
            for name in names
        }
        self._slots = Slots(process, routes, main.owner, is_glibc=main.name == GLIBC)

    def poll(self) -> None:
        """Opens the gate, the first time."""
        if time.monotonic() >= self._next_check:
            is_first, self._next_check = not self._next_check, time.monotonic() + _RECHECK_SECONDS
            with contextlib.suppress(OSError):
                if self.is_mapped():
                    self._read_overflows()
                    if self._slots.redirect() and not is_first:
                        self.complete_since = time.monotonic_ns()

    def close(self) -> None:
        """The gate stays: a thread may be in it, or the program may have kept its address."""
        with self._descriptors, contextlib.suppress(OSError):
            if self.is_mapped():
                self._slots.restore()
                self._read_overflows()

    def is_mapped(self) -> bool:
        """It is not after an exec."""
        return any(
            each.start == self._base and each.path == _NAME for each in read_mappings(self._process)
        )

    def can_be_bypassed(self) -> bool:
        """Whether the program keeps the address of the real free, to call it through a pointer."""
        frees = np.array(
            [real for real, (how, _) in self.functions.items() if how.block is not None], np.uint64
        )
        # The loader has a copy for its own blocks, and the allocator for its calls to itself.
        own = ("ld-", self._main.owner.mapping.name)
        mappings = [each for each in read_mappings(self._process) if not each.name.startswith(own)]
        batches = LiveMemory(self._process, touched_pages(self._process, mappings)).batches()
        return any(
            np.isin(rows[rows - frees.min() <= np.ptp(frees)], frees).any() for _, rows in batches
        )

    def _source_lines(self) -> list[str]:
        by_name = {name: real for real, (_, names) in self.functions.items() for name in names}
        lines = []
        for index, (real, (how, names)) in enumerate(self.functions.items()):
            positions = (how.block, how.size, how.count, how.result)
            registers = ", ".join("" if at is None else ARGUMENT_REGISTERS[at] for at in positions)
            is_aligned = any("align" in name for name in names)
            twin = by_name.get("memalign" if is_aligned else "malloc", real)
            plain = f"{twin:#x}" if how.may_throw else ""
            lines.append(f"gate {index}, {real:#x}, {registers}, {plain}, {int(is_aligned)}")
        return lines

    def _read_overflows(self) -> None:
        self.overflows = self._process.read_word(self._base + self.code.labels["overflows"])

    def _find(self) -> tuple[int, int] | None:
        """One that an earlier run left. It is empty if that run was killed as it mapped it."""
        for mapping in read_mappings(self._process):
            if mapping.path == _NAME and mapping.size == _CODE_BYTES and mapping.offset == 0:
                link = self._process.live_folder() / f"map_files/{mapping.start:x}-{mapping.end:x}"
                file = os.open(link, os.O_RDWR | os.O_NONBLOCK)
                if not os.fstat(file).st_size:
                    os.pwrite(file, self.code.content, 0)
                if os.pread(file, _CODE_BYTES, 0) == self.code.content:
                    return mapping.start, file
                os.close(file)
        return None

    def _map(self, held: Tracee | None) -> tuple[int, int]:
        total = self.code.labels["buckets"] + 64 * _BUCKETS
        sizes = {"CODE_BYTES": _CODE_BYTES, "TOTAL_BYTES": total}
        injector = Injector(self._process, loaded_objects(self._process), sizes)
        if held:
            injector.inject_held(held)
        else:
            self.pause_seconds = injector.inject()
        if not (found := self._find()):
            raise MemtraceError(
                f"{self._process} could not map the gate: it may be out of descriptors.", USE_SAMPLE
            )
        return found


def _check(process: Process, allocators: Sequence[Allocator], held: Tracee | None) -> Allocator:
    named = [each for each in allocators if each.name and each.name != "slices"]
    program = loaded_objects(process)[0]
    problem = None
    if not named or any(each.owner.bias == program.bias for each in named):
        problem = (
            "its allocator is linked statically, so no call to it passes a global offset table"
        )
    elif len(named) > 1 or named[0].name not in _SUPPORTED:
        problem = f"the gate is for glibc, jemalloc, tcmalloc and mimalloc, and it uses {named[-1]}"
    elif is_confined(process):
        problem = "its seccomp filter could kill it for the calls that map the gate"
    elif not held and any_thread_has(process, "TracerPid"):
        problem = "a debugger is attached to it"
    elif not held and Stat.read(process.live_folder()).state == "T":
        problem = "it is stopped, and would have to run to map the gate"
    if problem:
        raise MemtraceError(f"--fast cannot be used on {process}: {problem}.", USE_SAMPLE)
    return named[0]


def _lock(process: Process) -> int:
    """The kernel releases it when memtrace ends, however that happens."""
    folder = os.open(process.folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(folder)
        raise MemtraceError(
            f"Another memtrace --fast is tracing {process}.",
            f"Wait until it ends. Or: {USE_SAMPLE}",
        ) from None
    return folder


def _gated_functions(allocators: Sequence[Allocator]) -> dict[int, tuple[Signature, list[str]]]:
    """Those of the library that malloc binds to."""
    main = next(each for each in allocators if each.name in _SUPPORTED)
    functions: dict[int, tuple[Signature, list[str]]] = {}
    for allocator in (each for each in allocators if each.owner.bias == main.owner.bias):
        for symbol, how in allocator.functions.items():
            # glibc's reallocarray calls realloc through the table, and would be sampled twice.
            is_forwarder = main.name == GLIBC and symbol.name == "reallocarray"
            has_plain_twin = not how.may_throw or symbol.name in OPERATORS
            if how.is_heap and has_plain_twin and not is_forwarder:
                aliases = main.owner.elf.exports.overlapping(
                    range(symbol.address, symbol.address + 1)
                )
                names = list(dict.fromkeys([symbol.name, *(each.name for each in aliases)]))
                functions.setdefault(main.owner.bias + symbol.address, (how, names))
    return functions

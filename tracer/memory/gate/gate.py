"""The gate in one process: mapping it or finding it again, and opening and closing it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Sequence
from itertools import compress

import numpy as np

from tracer.arrays import Span
from tracer.errors import MemtraceError
from tracer.kernel.programs import Programs
from tracer.memory.allocators.functions import OPERATORS, Signature
from tracer.memory.allocators.search import GLIBC, Allocator
from tracer.memory.gate.entries import assign_entries, gate_code
from tracer.memory.gate.mapping import USE_SAMPLE, inject, prepare_injection
from tracer.memory.gate.slots import Route, Slots
from tracer.process.image.image import LoadedObject
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.mappings import open_mapped_file, read_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process, Stat, is_confined
from tracer.process.ptrace.holds import Hold
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.sampling import sample_distances

_NAME = "/memfd:memtrace-gate"
_SUPPORTED = (GLIBC, "jemalloc", "tcmalloc", "mimalloc")
_RECHECK_SECONDS = 0.25


class Gate:
    """The code that --fast puts between one process and its allocator."""

    def __init__(
        self,
        process: Process,
        space: AddressSpace,
        objects: Sequence[LoadedObject],
        allocators: Sequence[Allocator],
        *,
        rate: int,
        programs: Programs,
        supervisor: PtraceSupervisor,
        hold: Hold | None = None,
    ) -> None:
        """Refuses before it touches anything. `hold` is one that the process is in already."""
        self._process = process
        self._space = space
        self._main = main = _check(process, objects[0], allocators)
        self.entries = assign_entries(_gated_functions(allocators))
        # The other files that hand out blocks of their own, as by an operator new.
        self.left_out = {
            each.owner.mapping.name
            for each in allocators
            if each.owner.bias != main.owner.bias
            and OPERATORS.keys() & {s.name for s in each.functions}
        }
        self.code = gate_code(self.entries)
        labels = self.code.labels
        # How many samples found their bucket of the gate's filter full.
        self.overflows = 0
        with contextlib.ExitStack() as descriptors:
            descriptors.callback(os.close, _lock(process))
            self._base, self.file = self._find() or self._map(objects, supervisor, hold)
            descriptors.callback(os.close, self.file)
            data = sample_distances(rate).tobytes() + bytes(
                labels["overflows"] + 8 - labels["shards"]
            )
            space.write(self._base + labels["distances"], data)
            self._descriptors = descriptors.pop_all()
        routes = {
            name: Route(each.real, self._base + labels[f"entry_{each.label}"], each.how.returns)
            for each in self.entries
            for name in each.names
        }
        is_glibc = main.name == GLIBC
        self.slots = Slots(
            process,
            space,
            programs,
            supervisor,
            routes | _string_routes(objects, main),
            main.owner,
            is_glibc=is_glibc,
        )
        self._next_check = 0.0
        # A block that is older may have been freed by a library that did not use the gate yet.
        self.complete_since = 0

    @property
    def span(self) -> Span:
        return self._base, self._base + self.code.labels["TOTAL_BYTES"]

    def poll(self) -> None:
        """Opens the gate, the first time."""
        if time.monotonic() >= self._next_check:
            is_first, self._next_check = not self._next_check, time.monotonic() + _RECHECK_SECONDS
            with contextlib.suppress(OSError):
                if self.is_mapped:
                    self._read_overflows()
                    if self.slots.redirect() and not is_first:
                        self.complete_since = time.monotonic_ns()

    def close(self) -> None:
        """The gate stays: a thread may be in it, or the program may have kept its address."""
        with self._descriptors, contextlib.suppress(OSError):
            if self.is_mapped:
                self.slots.restore()
                self._read_overflows()

    @property
    def is_mapped(self) -> bool:
        """Whether the gate is still in the process. An exec removes it."""
        return self._space.is_current

    def can_be_bypassed(self) -> bool:
        """Whether the program keeps the address of the real free, to call it through a pointer."""
        frees = np.array(
            [each.real for each in self.entries if each.how.block is not None], np.uint64
        )
        # The loader has a copy for its own blocks, and the allocator for its calls to itself.
        own = ("ld-", self._main.owner.mapping.name)
        mappings = [
            each
            for each in read_mappings(self._process)
            if not (each.is_code_file or each.name.startswith(own))
        ]
        batches = LiveMemory(self._process, touched_pages(self._process, mappings)).batches()
        for pages, rows in batches:
            row, column = np.nonzero(rows - frees.min() <= np.ptp(frees))
            places = (pages[row] + column.astype(np.uint64) * np.uint64(8)).tolist()
            if set(compress(places, np.isin(rows[row, column], frees))) - self.slots.harmless:
                return True
        return False

    def _read_overflows(self) -> None:
        self.overflows = self._space.read_word(self._base + self.code.labels["overflows"])

    def _find(self) -> tuple[int, int] | None:
        """Looks for a gate that an earlier trace has left.

        Any process can map a file of that name. So it is only read, and must be the same.
        """
        size = self.code.labels["CODE_BYTES"]
        for mapping in read_mappings(self._process):
            if mapping.path == _NAME and mapping.size == size and mapping.offset == 0:
                file = open_mapped_file(self._process.live_folder(), mapping.start, mapping.end)
                if os.pread(file, size, 0) == self.code.content:
                    return mapping.start, file
                os.close(file)
        return None

    def _map(
        self, objects: Sequence[LoadedObject], supervisor: PtraceSupervisor, hold: Hold | None
    ) -> tuple[int, int]:
        process = self._process
        if is_confined(process):
            raise _refusal(
                process, "its seccomp filter could kill it for the calls that map the gate"
            )
        if Stat.read(process.live_folder()).state == "T":
            raise _refusal(process, "it is stopped, and would have to run to map the gate")
        injection = prepare_injection(process, objects, self.code.content)
        inject(injection, process, self._space, supervisor, hold)
        if not (found := self._find()):
            raise MemtraceError(
                f"{process} could not map the gate: it may be out of descriptors.", USE_SAMPLE
            )
        return found


def _check(process: Process, program: LoadedObject, allocators: Sequence[Allocator]) -> Allocator:
    named = [each for each in allocators if each.name and each.name != "slices"]
    if not named or any(each.owner.bias == program.bias for each in named):
        raise _refusal(
            process,
            "its allocator is linked statically, so no call to it passes a global offset table",
        )
    if len(named) > 1 or named[0].name not in _SUPPORTED:
        raise _refusal(
            process,
            f"the gate is for glibc, jemalloc, tcmalloc and mimalloc, and it uses {named[-1]}",
        )
    return named[0]


def _refusal(process: Process, problem: str) -> MemtraceError:
    return MemtraceError(f"--fast cannot be used on {process}: {problem}.", USE_SAMPLE)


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


def _string_routes(objects: Sequence[LoadedObject], main: Allocator) -> dict[str, Route]:
    """The gate cannot measure a string. So an allocator's own strdup gives way to the C library's,
    which calls malloc.
    """
    return {
        symbol.name: Route(main.owner.bias + symbol.address, libc.bias + twin.address, True)
        for symbol, how in main.functions.items()
        if how.copies_string
        for libc in objects
        if libc.mapping.name.startswith(("libc.", "libc-"))
        and (twin := libc.elf.exports.find(symbol.name))
    }


def _gated_functions(allocators: Sequence[Allocator]) -> dict[int, tuple[Signature, list[str]]]:
    """Returns the functions of the library that malloc binds to, by address."""
    main = next(each for each in allocators if each.name in _SUPPORTED)
    functions: dict[int, tuple[Signature, list[str]]] = {}
    for allocator in (each for each in allocators if each.owner.bias == main.owner.bias):
        for symbol, how in allocator.functions.items():
            # glibc's reallocarray calls realloc through the table, and would be sampled twice.
            is_forwarder = main.name == GLIBC and symbol.name == "reallocarray"
            has_plain_twin = not how.may_throw or symbol.name in OPERATORS
            if how.is_heap and has_plain_twin and not (is_forwarder or how.copies_string):
                aliases = main.owner.elf.exports.overlapping(
                    range(symbol.address, symbol.address + 1)
                )
                names = list(dict.fromkeys([symbol.name, *(each.name for each in aliases)]))
                functions.setdefault(main.owner.bias + symbol.address, (how, names))
    return functions

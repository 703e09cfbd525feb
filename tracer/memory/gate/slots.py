"""Leads the calls that go through each global offset table to the gate, and back again.

A program may keep a function's address, and compare it later. So a slot whose value is also used
in that way never changes. Its calls are rewritten to go through a spare word in its place.
"""

import contextlib
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracer.arch.code import call_through, slot_uses
from tracer.binary.elf import MalformedElf
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes
from tracer.process.image.image import LoadedObject
from tracer.process.image.mappings import Mapping as FileMapping
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process
from tracer.process.ptrace.supervisor import PtraceSupervisor

# These take the addresses only for their own rare uses, such as transactional memory.
_RUNTIME_LIBRARIES = ("libc.", "libc-", "libstdc++.")
# Up to this many calls are rewritten although no other use of their slot was found.
_MAX_PRECAUTIONS = 16


@dataclass(frozen=True)
class Route:
    """One allocator function's own address, and that of its entry in the gate."""

    real: int
    gate: int
    allocates: bool


@dataclass(frozen=True)
class _Slot:
    owner: LoadedObject
    route: Route
    # The slot itself, and the word that is switched. These are addresses in the process.
    address: int
    switch: int
    # The code that the slot points into while it is still unresolved.
    unresolved: range = range(0)
    # If the switch is a spare word: the instructions that have to read it.
    calls: Sequence[int] = ()


class Slots:
    """A word is written only while it holds what is expected, so the loader's own writes win."""

    def __init__(
        self,
        process: Process,
        space: AddressSpace,
        programs: Programs,
        supervisor: PtraceSupervisor,
        routes: Mapping[str, Route],
        allocator: LoadedObject,
        *,
        is_glibc: bool,
    ) -> None:
        self._process = process
        self._space = space
        self._programs = programs
        self._supervisor = supervisor
        self._routes = routes
        self._allocator = allocator
        self._is_glibc = is_glibc
        self._code: set[tuple[int, int, int]] = set()
        self._slots: dict[LoadedObject, list[_Slot]] = {}
        # The files that keep a pointer to an allocation function. Calls through it go unseen.
        self.bypassing: set[str] = set()
        # The slots that keep their values, and that no call is known to go through.
        self.harmless: set[int] = set()
        # The files that could not be written to, at the last try.
        self.unwritable: set[str] = set()
        self._is_tracing = False

    def redirect(self) -> bool:
        """Points the allocator's slots at the gate, also in new libraries.

        Returns whether a free could have gone around the gate.
        """
        slots, bypassed = self._find_slots(), False
        self._rewrite_calls(slots, to_switch=True)
        for slot in slots:
            with contextlib.suppress(OSError):
                value, route = self._space.read_word(slot.switch), slot.route
                if value == route.real or (value != route.gate and value in slot.unresolved):
                    self._write(slot, slot.switch, _word(route.gate))
                    bypassed |= value == route.real
        self._let_go()
        return bypassed

    def restore(self) -> None:
        """A slot that was unresolved gets what the loader would have put there."""
        slots, self.unwritable = self._find_slots(), set()
        for slot in slots:
            with contextlib.suppress(OSError):
                if self._space.read_word(slot.switch) == slot.route.gate:
                    self._write(slot, slot.switch, _word(slot.route.real))
        self._rewrite_calls(slots, to_switch=False)
        self._let_go()

    def _write(self, slot: _Slot, address: int, new: bytes) -> bool:
        """Changes one word, and returns whether that worked.

        Some kernels let only a ptracer write to a read-only page, as a bound table is.
        """
        old = self._space.read(address, len(new))
        try:
            self._space.write(address, new)
        except OSError:
            if self._space.is_current and slot.owner.mapping.name not in self.unwritable:
                self._is_tracing = True
                with contextlib.suppress(OSError):
                    self._supervisor.replace(self._process, address, old, new)
        if not (is_written := old == new or self._space.read(address, len(new)) != old):
            self.unwritable.add(slot.owner.mapping.name)
        return is_written

    def _let_go(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            self._supervisor.let_go()

    def _rewrite_calls(self, slots: Sequence[_Slot], *, to_switch: bool) -> None:
        """Changes the call instructions that use these slots.

        No thread may run an instruction that is half written. So each gets a probe meanwhile, for
        which the kernel runs a copy of its own.
        """

        def is_due(slot: _Slot, call: int) -> bool:
            with contextlib.suppress(OSError):
                place, old = call_through(call, slot.address if to_switch else slot.switch)
                is_bound = self._space.read_word(slot.address) == slot.route.real
                return is_bound and self._space.read(place, len(old)) == old
            return False

        due = [(slot, call) for slot in slots for call in slot.calls if is_due(slot, call)]
        links: list[int] = []
        try:
            for owner in {slot.owner for slot, _ in due}:
                offsets = (owner.elf.offset_of(c - owner.bias) for s, c in due if s.owner == owner)
                where = {"pid": self._process.pid, "tid": self._process.live_thread()}
                probes = list(map(Uprobe, offsets))
                links += attach_uprobes(self._programs, "on_hit", owner.elf.fd, probes, **where)
            for slot, call in due:
                if is_due(slot, call) and self._write(slot, slot.switch, _word(slot.route.real)):
                    self._write(
                        slot, *call_through(call, slot.switch if to_switch else slot.address)
                    )
        finally:
            detach_uprobes(links)

    def _find_slots(self) -> list[_Slot]:
        mappings = read_mappings(self._process)
        code = {(m.start, m.inode, self._time_written(m)) for m in mappings if m.is_code_file}
        if code != self._code:
            known, self._slots, is_from_start = self._slots, {}, True
            for each in loaded_objects(self._process):
                # A library that dlopen loaded may bind to an allocator of its own choice.
                resolves_as_usual = is_from_start or self._is_glibc
                is_from_start &= not each.mapping.name.startswith("ld-")
                with contextlib.suppress(MalformedElf):
                    slots = (
                        known[each] if each in known else self._slots_of(each, resolves_as_usual)
                    )
                    self._slots[each] = list(slots)
            self._code = code
        return [slot for slots in self._slots.values() for slot in slots]

    def _time_written(self, mapping: FileMapping) -> int:
        """A library may be overwritten in place, and loaded again at the same address."""
        with contextlib.suppress(OSError):
            link = self._process.folder / f"map_files/{mapping.start:x}-{mapping.end:x}"
            return link.stat().st_mtime_ns
        return 0

    def _slots_of(self, owner: LoadedObject, resolves_as_usual: bool) -> Iterator[_Slot]:
        elf, bias, name = owner.elf, owner.bias, owner.mapping.name
        # An allocator's calls to itself have been counted already. glibc's are the rest of libc's.
        is_inner = bias == self._allocator.bias and not self._is_glibc
        routes = {
            address: route
            for address, symbol in elf.imports.items()
            if (route := self._routes.get(symbol))
            and address % 8 == 0
            and not (is_inner and route.allocates)
        }
        uses = slot_uses(elf, routes.keys() - elf.call_slots)
        own_code, spare = range(owner.mapping.start, owner.mapping.end), _spare_words(owner)
        for address, route in routes.items():
            place, used = bias + address, uses.get(address)
            is_slot = address in elf.address_slots
            is_only_called = is_slot and used and used.calls and not used.is_address_taken
            # Code of the large model reads a slot in a way that cannot be found.
            switch = next(spare, None) if used and used.calls else None
            must_switch = used and (len(used.calls) > _MAX_PRECAUTIONS or not switch)
            if not used or (is_only_called and must_switch):
                is_lazy = resolves_as_usual and elf.is_lazy_slot(address)
                yield _Slot(owner, route, place, place, own_code if is_lazy else range(0))
                continue
            if name.startswith(_RUNTIME_LIBRARIES) or is_only_called:
                self.harmless.add(place)
            elif route.allocates:
                self.bypassing.add(name)
            if switch and is_slot:
                yield _Slot(owner, route, place, switch, calls=[bias + at for at in used.calls])


def _word(value: int) -> bytes:
    return value.to_bytes(8, "little")


def _spare_words(owner: LoadedObject) -> Iterator[int]:
    """Yields the addresses of words in a file's memory that are free for use.

    Nothing uses the rest of a read-only segment's last page. Code comes last, for the stub.
    """
    loads = (each for each in owner.elf.segments if each.kind == "PT_LOAD" and not each.is_data)
    for load in sorted(loads, key=lambda each: each.is_code):
        end = owner.bias + load.address + load.memory_size
        yield from range(end + -end % mmap.PAGESIZE - 8, end - 1, -8)

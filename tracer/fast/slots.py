"""Points the allocator's slots in every global offset table at the gate, and back again."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from tracer.binary.elf import MalformedElf
from tracer.target.loader import LoadedObject, loaded_objects
from tracer.target.mappings import read_mappings
from tracer.target.process import Process


@dataclass(frozen=True)
class Route:
    real: int
    gate: int
    allocates: bool


class Slots:
    """A slot is written only while it holds what is expected, so the loader's own writes win."""

    def __init__(
        self,
        process: Process,
        routes: Mapping[str, Route],
        allocator: LoadedObject,
        *,
        is_glibc: bool,
    ) -> None:
        self._process = process
        self._routes = routes
        self._allocator = allocator
        self._is_glibc = is_glibc
        self._code: set[tuple[int, int]] = set()
        # Each slot's route, and the code that it points into while it is still unresolved.
        self._slots: dict[int, tuple[Route, range]] = {}

    def redirect(self) -> bool:
        """Also in new libraries. Returns whether a free could have gone around the gate."""
        self._find_slots()
        bypassed = False
        for address, (route, unresolved) in self._slots.items():
            with contextlib.suppress(OSError):
                value = self._process.read_word(address)
                if value == route.real or (value != route.gate and value in unresolved):
                    self._process.write(address, route.gate.to_bytes(8, "little"))
                    bypassed |= value == route.real
        return bypassed

    def restore(self) -> None:
        """A slot that was unresolved gets what the loader would have put there."""
        self._find_slots()
        for address, (route, _) in self._slots.items():
            with contextlib.suppress(OSError):
                if self._process.read_word(address) == route.gate:
                    self._process.write(address, route.real.to_bytes(8, "little"))

    def _find_slots(self) -> None:
        code = {
            (each.start, each.inode) for each in read_mappings(self._process) if each.is_code_file
        }
        if code == self._code:
            return
        self._code, self._slots, is_from_start = code, {}, True
        for each in loaded_objects(self._process):
            # A library that dlopen loaded may bind to an allocator of its own choice.
            resolves_as_usual = is_from_start or self._is_glibc
            unresolved = (
                range(each.mapping.start, each.mapping.end) if resolves_as_usual else range(0)
            )
            is_from_start &= not each.mapping.name.startswith("ld-")
            # An allocator's calls to itself have been counted already. glibc's are the rest of
            # libc's.
            is_inner = each.bias == self._allocator.bias and not self._is_glibc
            with contextlib.suppress(MalformedElf):
                for address, name in each.elf.imports.items():
                    route = self._routes.get(name)
                    if route and address % 8 == 0 and not (is_inner and route.allocates):
                        is_lazy = each.elf.is_lazy_slot(address)
                        self._slots[each.bias + address] = (
                            route,
                            unresolved if is_lazy else range(0),
                        )

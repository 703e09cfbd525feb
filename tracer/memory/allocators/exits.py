"""The probe sites at which calls of a process's allocation functions end, in whichever file."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tracer.arch.code import ExitPath, ExitSite, Flow, exit_site
from tracer.binary.symbols import Symbol
from tracer.memory.allocators.functions import Signature
from tracer.process.image.image import LoadedObject
from tracer.process.proc.process import Process
from tracer.recording.stacks.unwind_table import load_table

_MAX_FUNCTIONS = 1000

# Some code in a loaded object, by its address in the file.
_Place = tuple[LoadedObject, int]


class Exits:
    """A tail call can leave the file, as when a wrapper ends in the function that it wraps."""

    def __init__(self, process: Process, objects: Sequence[LoadedObject]) -> None:
        self._process = process
        self._objects = objects
        self.sites: dict[LoadedObject, set[ExitSite]] = defaultdict(set)
        self._seen: set[tuple[_Place, bool, bool]] = set()
        self.flow = functools.cache(lambda owner: Flow(owner.elf, load_table(owner.elf).rule_at))
        self._exit_paths = functools.cache(lambda owner, entry: self.flow(owner).exit_paths(entry))

    def add(
        self,
        owner: LoadedObject,
        function: Symbol,
        how: Signature,
        occupied: dict[LoadedObject, Collection[int]],
    ) -> None:
        stores_result, pending = how.result is not None, [(owner, function.address)]
        while pending and len(self._seen) < _MAX_FUNCTIONS:
            owner, _ = place = pending.pop()
            if (place, stores_result, how.may_throw) in self._seen:
                continue
            self._seen.add((place, stores_result, how.may_throw))
            ways, slots = self._exit_paths(*place)
            for way in ways:
                # A call that never ends is counted as dropped. But one that may throw has a reason
                # of its own not to end, so there the jump into the unknown must be seen.
                if way.result or (how.may_throw and not way.imported):
                    taken = occupied.get(owner, ())
                    site = exit_site(owner.elf, way, taken, stores_result=stores_result)
                    self.sites[owner].add(site)
                if not way.result:
                    pending += self._targets(owner, function.name, way, slots)

    def _targets(
        self, owner: LoadedObject, name: str, way: ExitPath, slots: Collection[int]
    ) -> Iterator[_Place]:
        """Where a jump may lead. A wrong guess costs traps, and never gives a wrong result."""
        if way.imported:
            yield from self._definition(way.imported, self._objects)
            return
        # A wrapper gets its pointer from dlsym(RTLD_NEXT), perhaps only at its first call.
        if owner in self._objects:
            yield from self._definition(name, self._objects[self._objects.index(owner) + 1 :])
        for slot in slots:
            with contextlib.suppress(OSError):
                value = self._process.read_word(owner.bias + slot)
                # An exported variable, such as a hook of glibc before 2.34, is one step further.
                if slot in owner.elf.imports and not self._code_at(value):
                    value = self._process.read_word(value)
                yield from self._code_at(value)

    def _definition(self, name: str, objects: Sequence[LoadedObject]) -> list[_Place]:
        found = ((each, each.elf.exports.find(name)) for each in objects)
        return [(each, symbol.address) for each, symbol in found if symbol][:1]

    def _code_at(self, address: int) -> list[_Place]:
        """Returns the function that starts at this address, if one does.

        A probe in the middle of an instruction would break it.
        """
        return [
            (each, address - each.bias)
            for each in self._objects
            if each.mapping.start <= address < each.mapping.end
            and self.flow(each).is_function(address - each.bias)
        ]

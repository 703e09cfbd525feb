"""Says which global, thread or mapping a root's address belongs to."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracer.arch.cpu import RED_ZONE
from tracer.arrays import Words
from tracer.binary.symbolizer import ModuleNames, readable_names
from tracer.capture.model.heap import Root, RootKind
from tracer.memory.reachability.roots import Place
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE

# A long run of pointers with no symbol is taken for an array, which may have empty slots.
_GAP_IN_AN_ARRAY, _LEAST_ARRAY = 512, 64


class RootNames:
    """The names of the roots of one process image."""

    def __init__(self, image: ProcessImage) -> None:
        self._image = image
        self._threads = sorted(image.threads, key=lambda each: -each.sp)
        self._names: dict[int, ModuleNames] = {}
        self._known: dict[int, Root] = {}
        ends = [each.end for each in image.mappings]
        for each in image.threads:
            ends += [each.sp - RED_ZONE, each.thread_pointer - PAGE + 1, each.thread_pointer + PAGE]
        self._ends = [*sorted(ends), 2**64]

    def describe(self, address: int) -> Root:
        if address not in self._known:
            (self._known[address],) = _demangled([self._find(address)[0]])
        return self._known[address]

    def variables(self, addresses: Words) -> tuple[Words, list[Root]]:
        """Takes different addresses, in order. Returns the first of each variable, and its name."""
        firsts, roots, at = [], [], 0
        run_ends = _run_ends(addresses)
        while at < len(addresses):
            root, end = self._find(address := int(addresses[at]))
            firsts.append(address)
            roots.append(root)
            following = bisect.bisect_left(addresses.data, end, at + 1)
            if root.kind == RootKind.GLOBAL and root.symbol is None:
                following = min(following, int(run_ends[run_ends.searchsorted(at, "right")]))
            at = following
        return np.array(firsts, np.uint64), _demangled(roots)

    def _find(self, address: int) -> tuple[Root, int]:
        """Also returns an address up to which all belongs to the same root, or has no symbol."""
        if address <= max(Place):
            return Root(RootKind[Place(address).name]), address + 1
        end = self._ends[bisect.bisect(self._ends, address)]
        if owner := self._image.object_at(address):
            inner, module = address - owner.bias, owner.mapping.name
            names = self._names.setdefault(owner.bias, ModuleNames(owner.elf, module))
            if symbol := names.covering(inner):
                return Root(
                    RootKind.GLOBAL, module, symbol.name
                ), owner.bias + symbol.address + symbol.size
            return Root(RootKind.GLOBAL, module, offset=inner), min(
                end, owner.bias + names.next_start(inner)
            )
        return self._region(address), end

    def _region(self, address: int) -> Root:
        if not (mapping := self._image.mapping_at(address)):
            return Root(RootKind.OTHER_MEMORY)
        # Stacks may share a mapping. The nearest stack pointer below the address is its own.
        for thread in self._threads:
            if mapping.start <= thread.sp <= address + RED_ZONE and thread.sp < mapping.end:
                return Root(RootKind.STACK, tid=thread.tid)
            if abs(address - thread.thread_pointer) < PAGE:
                return Root(RootKind.THREAD_LOCAL, tid=thread.tid)
        if mapping.inode:
            return Root(RootKind.MAPPED_FILE, mapping.name)
        return Root(RootKind.OTHER_MEMORY)


def _run_ends(addresses: Words) -> NDArray[np.intp]:
    """Returns the index after each run of addresses that seem to be one variable."""
    gaps = np.diff(addresses, append=np.uint64(2**64 - 1))
    wide = np.flatnonzero(gaps > _GAP_IN_AN_ARRAY) + 1
    lengths = np.diff(wide, prepend=0)
    is_array = np.repeat(lengths >= _LEAST_ARRAY, lengths)
    return np.flatnonzero(gaps > np.where(is_array, _GAP_IN_AN_ARRAY, 0)) + 1


def _demangled(roots: Sequence[Root]) -> list[Root]:
    names = readable_names(each.symbol for each in roots if each.symbol)
    names = {symbol: name.replace("[abi:cxx11]", "") for symbol, name in names.items()}
    return [replace(each, symbol=names[each.symbol]) if each.symbol else each for each in roots]

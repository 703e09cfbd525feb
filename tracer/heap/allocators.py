"""Which functions a process really allocates with."""

from dataclasses import dataclass

from tracer.binary.symbols import Symbol
from tracer.errors import MemtraceError
from tracer.heap.functions import STANDARD, Signature
from tracer.target.loader import LoadedObject


@dataclass(frozen=True)
class Allocator:
    name: str
    owner: LoadedObject
    functions: dict[Symbol, Signature]

    def __str__(self) -> str:
        return f"{self.name} in {self.owner.mapping.name}"


@dataclass(frozen=True)
class AllocatorChoice:
    """What the user said, where the search needs help."""

    object_name: str | None = None
    prefix: str = ""


def find_allocators(
    label: str, objects: list[LoadedObject], choice: AllocatorChoice
) -> list[Allocator]:
    """A call binds to the first object, in the loader's order, that exports the name."""
    if choice.object_name:
        objects = _named_objects(label, objects, choice.object_name)
    unbound = {choice.prefix + name: signature for name, signature in STANDARD.items()}
    allocators = []
    for each in objects:
        is_searched_whole = each is objects[0] and (choice.object_name or len(objects) == 1)
        functions = {}
        for name in list(unbound):
            found = each.elf.exports.find(name)
            if symbol := found or (is_searched_whole and each.elf.symbols.find(name)):
                functions[symbol] = unbound.pop(name)
        if functions:
            allocators.append(Allocator("glibc", each, functions))
        if not unbound:
            break
    if choice.prefix + "malloc" in unbound:
        raise MemtraceError(
            f"{label} has no function named {choice.prefix}malloc.",
            "If its allocator has a prefix, give that with --symbols-prefix.",
        )
    return allocators


def _named_objects(label: str, objects: list[LoadedObject], name: str) -> list[LoadedObject]:
    """Takes a path, a file name, or a library's short name as memleak does: `c` for libc."""
    short = name.rpartition("/")[2]
    found = [
        each
        for each in objects
        if each.mapping.name == short
        or each.mapping.name.startswith((f"{short}.", f"lib{short}.so", f"lib{short}-"))
    ]
    if not found:
        mapped = ", ".join(each.mapping.name for each in objects[:12])
        raise MemtraceError(f"{label} has not mapped {name}.", f"Give -O one of: {mapped}.")
    return found[:1]

"""Which entry of the gate stands in for each of an allocator's functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracer.arch.code import Code, load_code
from tracer.memory.allocators.functions import Signature

# The gate's entries for each shape of function, by the arguments of its Signature.
_SHAPES = {
    (0, None, None, None): "free",
    (None, 0, None, None): "malloc",
    (None, 1, 0, None): "calloc",
    (0, 1, None, None): "realloc",
    (0, 2, 1, None): "reallocarray",
    (None, 1, None, None): "memalign",
    (None, 2, None, 0): "posix_memalign",
}


@dataclass(frozen=True)
class Entry:
    """One function that the gate stands in for."""

    # What ends the names of its labels in the gate's code.
    label: str
    real: int
    how: Signature
    names: Sequence[str]


def assign_entries(functions: Mapping[int, tuple[Signature, list[str]]]) -> list[Entry]:
    """Takes each function by its address, with its names."""
    used: Counter[str] = Counter()
    entries = []
    for real, (how, names) in functions.items():
        shape = _SHAPES[how.block, how.size, how.count, how.result]
        if how.may_throw:
            shape = "aligned_new" if any("align" in name for name in names) else "new"
        entries.append(Entry(f"{shape}_{used[shape]:02o}", real, how, names))
        used[shape] += 1
    return entries


def gate_code(entries: Sequence[Entry]) -> Code:
    """Returns the gate, with the address of each function in its entry."""
    by_name = {name: each.real for each in entries for name in each.names}
    words = {f"real_{each.label}": each.real for each in entries}
    for each in (each for each in entries if each.how.may_throw):
        plain = "memalign" if each.label.startswith("aligned") else "malloc"
        words[f"plain_{each.label}"] = by_name.get(plain, each.real)
    return load_code("gate").with_words(words)

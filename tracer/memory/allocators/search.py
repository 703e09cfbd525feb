"""Which functions a process really allocates with."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.symbolizer import ModuleNames
from tracer.binary.symbols import Symbol
from tracer.capture.model.heap import AllocatorInfo, AllocatorKind
from tracer.errors import MemtraceError
from tracer.memory.allocators import functions as known
from tracer.memory.allocators.functions import Signature
from tracer.process.image.image import LoadedObject
lazy from tracer.arch.code import Flow
lazy from tracer.recording.stacks.unwind_table import load_table

GLIBC, _POOL = "glibc", "a pool"
_JEMALLOC_PREFIXES = ("je_", "_rjem_", "jemalloc_", "duckdb_je_", "je_arrow_")
# A function or string that only this allocator has.
_MARKS = {"mallocx": "jemalloc", "tc_malloc": "tcmalloc", "mi_malloc": "mimalloc"}
_BOUND = known.STANDARD | known.JEMALLOC | known.DERIVED
_C_LIBRARIES = (GLIBC, "musl")
_GLIBC_MARKS = ("gnu_get_libc_version", "main_arena")


@dataclass(frozen=True)
class Allocator:
    """One allocator in a process, with the functions to probe."""

    # None for functions that are probed, and are not worth a mention.
    name: str | None
    owner: LoadedObject
    functions: dict[Symbol, Signature]

    @property
    def info(self) -> AllocatorInfo:
        if self.name == _POOL:
            return AllocatorInfo(AllocatorKind.POOL, module=self.owner.mapping.name)
        return AllocatorInfo(AllocatorKind.LIBRARY, self.name or "", self.owner.mapping.name)

    def __str__(self) -> str:
        return f"{self.name or 'functions'} in {self.owner.mapping.name}"


@dataclass(frozen=True)
class AllocatorChoice:
    """What the user said, where the search needs help."""

    object_name: str | None = None
    prefix: str = ""
    # A program's own pool.
    pool: tuple[tuple[str, Signature], ...] = ()


class NoAllocator(MemtraceError):
    """The process has no allocator that memtrace knows."""


class _Symbols:
    """An object's exports. A program can also have an allocator that it does not export."""

    def __init__(self, owner: LoadedObject, *, whole: bool) -> None:
        self.owner = owner
        self._tables = ModuleNames(owner.elf, "").tables if whole else [owner.elf.exports]

    def find(self, name: str) -> Symbol | None:
        return next(filter(None, (table.find(name) for table in self._tables)), None)

    def functions(
        self, wanted: Mapping[str, Signature], prefix: str = ""
    ) -> dict[Symbol, Signature]:
        return {symbol: how for name, how in wanted.items() if (symbol := self.find(prefix + name))}

    def family(self, prefix: str = "") -> str:
        for mark, family in _MARKS.items():
            if self.find(prefix + mark) or prefix + "malloc" == mark:
                return family
        if any(map(self.find, _GLIBC_MARKS)) and not prefix:
            return GLIBC
        is_musl = self.find("__libc_malloc_impl") or self.find("_dl_debug_addr")
        return "musl" if is_musl and not prefix else f"{prefix}malloc"


def find_allocators(
    label: str, objects: Sequence[LoadedObject], choice: AllocatorChoice
) -> list[Allocator]:
    """The one that malloc binds to comes first."""
    if choice.object_name:
        objects = [_named_object(label, objects, choice.object_name)]
    sources = [_Symbols(each, whole=each is objects[0]) for each in objects]
    found = list(_bound_allocators(sources, choice.prefix))
    if not choice.prefix:
        found += [each for source in sources for each in _side_allocators(source)]
    if choice.pool:
        found += _pools(label, objects, dict(choice.pool))
    if not found:
        raise NoAllocator(
            f"{label} has no function named {choice.prefix}malloc.",
            "If it is static and stripped, install its debug symbols; if its allocator has a "
            "prefix, "
            "give --symbols-prefix. `memtrace rss --stacks` works with any allocator.",
        )
    # The C library comes after any allocator that wraps its mmap.
    for source in reversed(sources):
        if source.find("munmap") and (source.family() in _C_LIBRARIES or len(sources) == 1):
            found.append(Allocator(None, source.owner, source.functions(known.MAPPING)))
            break
    return found


def other_allocators(objects: Sequence[LoadedObject]) -> list[AllocatorInfo]:
    """Returns the allocators beside glibc's that a process has, whether or not it uses them."""
    marks = _MARKS | {f"{each}mallocx": "jemalloc" for each in _JEMALLOC_PREFIXES}
    marks |= {"scalable_malloc": "TBB", "__libc_malloc_impl": "musl", "_dl_debug_addr": "musl"}
    found = []
    for each in objects:
        source, module = _Symbols(each, whole=each is objects[0]), each.mapping.name
        names = {name for mark, name in marks.items() if source.find(mark)}
        # The file of a core may be missing.
        names = names or {name for name in marks.values() if re.match(f"(lib|ld-){name}", module)}
        found += [AllocatorInfo(AllocatorKind.LIBRARY, name, module) for name in sorted(names)]
    return found


def _bound_allocators(sources: Sequence[_Symbols], prefix: str) -> Iterator[Allocator]:
    """A call binds to the first object, in the loader's order, that exports the name."""
    unbound = _BOUND
    for source in sources:
        functions = source.functions(unbound, prefix)
        is_program, is_allocator = source is sources[0], bool(source.find(prefix + "malloc"))
        family = source.family(prefix) if is_allocator else None
        derived = {s: how for s, how in functions.items() if s.name in known.DERIVED}
        own = {s: how for s, how in functions.items() if s not in derived}
        if is_program and not is_allocator:
            own = {}
        # An allocator's library may call its own malloc past the table that --fast changes.
        if family and family not in _C_LIBRARIES and not is_program:
            own |= derived
        else:
            own |= _allocating_by_themselves(source, derived)
        if own:
            has_malloc = prefix + "malloc" in {each.name for each in own}
            yield Allocator(family if has_malloc else None, source.owner, own)
        exported: Callable[[str], Symbol | None] = source.owner.elf.exports.find
        unbound = {name: how for name, how in unbound.items() if not exported(prefix + name)}


def _allocating_by_themselves(
    source: _Symbols, derived: dict[Symbol, Signature]
) -> dict[Symbol, Signature]:
    """Returns the C++ operators that need probes of their own.

    If one operator new can return with no call of malloc, all the operators beside it count.
    """
    if not derived:
        return {}
    elf = source.owner.elf
    addresses = frozenset(each.address for each in source.functions(_BOUND))
    own = {
        symbol.name
        for symbol, how in derived.items()
        if how.returns and _returns_without(elf, symbol.address, addresses)
    }
    if own & known.OPERATORS.keys():
        own |= known.OPERATORS.keys()
    return {symbol: how for symbol, how in derived.items() if symbol.name in own}


@functools.lru_cache(maxsize=256)
def _returns_without(elf: ElfFile, entry: int, addresses: frozenset[int]) -> bool:
    callees: set[str | int] = {*_BOUND, *addresses - {entry}}
    with contextlib.suppress(MalformedElf):
        return _flow(elf).can_return_without(entry, callees)
    return False


@functools.lru_cache(maxsize=1)
def _flow(elf: ElfFile) -> Flow:
    return Flow(elf, load_table(elf).rule_at)


def _side_allocators(source: _Symbols) -> Iterator[Allocator]:
    """Yields the allocators that a program calls by names of their own."""
    for prefix in _JEMALLOC_PREFIXES:
        if source.find(f"{prefix}mallocx"):
            own = source.functions(known.STANDARD | known.JEMALLOC, prefix)
            if source.find("zmalloc_used_memory"):
                own |= source.functions(known.REDIS)
            yield Allocator("jemalloc", source.owner, own)
    for mark, functions in (("tc_malloc", known.TCMALLOC), ("mi_malloc", known.MIMALLOC)):
        if source.find(mark):
            yield Allocator(
                None if source.find("malloc") else _MARKS[mark],
                source.owner,
                source.functions(functions),
            )
    if source.find("scalable_malloc"):
        yield Allocator("TBB", source.owner, source.functions(known.TBB))
    # From GLib 2.76 a slice is a call of malloc, and G_SLICE is gone.
    if source.find("g_slice_alloc") and b"always-malloc" in source.owner.elf.contents(".rodata"):
        yield Allocator("slices", source.owner, source.functions(known.GLIB_SLICES))


def _pools(
    label: str, objects: Sequence[LoadedObject], wanted: dict[str, Signature]
) -> Iterator[Allocator]:
    for each in objects:
        if wanted and (functions := _Symbols(each, whole=True).functions(wanted)):
            yield Allocator(_POOL, each, functions)
            wanted = {
                name: how for name, how in wanted.items() if name not in {s.name for s in functions}
            }
    if wanted:
        raise MemtraceError(
            f"{label} has no function named {' or '.join(wanted)}.",
            "Give the name as `nm` shows it: mangled, for C++. An inlined function has none.",
        )


def _named_object(label: str, objects: Sequence[LoadedObject], name: str) -> LoadedObject:
    """Takes a path, a file name, or a library's short name as memleak does: `c` for libc."""
    short = re.escape(name.rpartition("/")[2])
    for each in objects:
        if re.fullmatch(rf"{short}(\..*)?|lib{short}(\.so|-).*", each.mapping.name):
            return each
    mapped = ", ".join(each.mapping.name for each in objects[:12])
    raise MemtraceError(f"{label} has not mapped {name}.", f"Give -O one of: {mapped}.")

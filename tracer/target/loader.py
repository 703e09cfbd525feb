"""The dynamic loader's view of a process: which ELF files it has, where, and in what order."""

import contextlib
import struct
from dataclasses import dataclass

from tracer.binary.elf import ElfFile, MalformedElf
from tracer.errors import MemtraceError
from tracer.target.mappings import Mapping, open_mapped_file, read_mappings
from tracer.target.process import Process

_AT_ENTRY = 9
_DT_DEBUG = 21
_MAX_OBJECTS = 10_000


@dataclass(frozen=True)
class LoadedObject:
    mapping: Mapping
    elf: ElfFile
    # What is added to an address in the file to get the address in the process.
    bias: int


def require_64_bit(process: Process) -> None:
    with (process.live_folder() / "exe").open("rb") as executable:
        if executable.read(5) == b"\x7fELF\x01":
            raise MemtraceError(
                f"{process} is a 32-bit program, and memtrace traces only 64-bit ones.",
                "Use valgrind or strace on it. `memtrace rss` works too.",
            )


def load_object(process: Process, mapping: Mapping) -> LoadedObject:
    file = open_mapped_file(process.live_folder(), mapping.start, mapping.end)
    elf = ElfFile(file, mapping.path)
    return LoadedObject(mapping, elf, mapping.start - elf.code_address(mapping.offset))


def loaded_objects(process: Process) -> list[LoadedObject]:
    """In the order in which the loader looks symbols up: the program comes first."""
    objects: dict[tuple[int, int], LoadedObject] = {}
    for mapping in read_mappings(process):
        if mapping.is_code_file:
            with contextlib.suppress(OSError, MalformedElf):
                loaded = load_object(process, mapping)
                objects.setdefault((mapping.inode, loaded.bias), loaded)
    entry = process.auxiliary_vector().get(_AT_ENTRY, 0)
    found = sorted(objects.values(), key=lambda each: each.bias + each.elf.entry != entry)
    rank = {bias: index for index, bias in enumerate(_link_map(process, found[0]))} if found else {}
    return sorted(found, key=lambda each: rank.get(each.bias, len(rank)))


def _link_map(process: Process, program: LoadedObject) -> list[int]:
    """The bias of each object, from the list that the loader keeps for debuggers."""
    biases: list[int] = []
    dynamic = program.elf.segment("PT_DYNAMIC")
    if dynamic:
        with contextlib.suppress(OSError):
            size = min(dynamic.size, 2**16) // 16 * 16
            tags = dict(
                struct.iter_unpack("QQ", process.read(program.bias + dynamic.address, size))
            )
            link = process.read_word(tags.get(_DT_DEBUG, 0) + 8)
            while link and len(biases) < _MAX_OBJECTS:
                bias, _, _, link = struct.unpack("4Q", process.read(link, 32))
                biases.append(bias)
    return biases

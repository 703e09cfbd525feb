"""The dynamic loader's view of a process: which ELF files it has, where, and in what order."""

import contextlib
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from tracer.binary.elf import ElfFile, MalformedElf
from tracer.errors import MemtraceError, unless_out_of_descriptors
from tracer.target.address_space import AddressSpace, NotReady
from tracer.target.mappings import Mapping, open_mapped_file, read_mappings
from tracer.target.process import Process

AT_BASE, _AT_ENTRY = 7, 9
_DT_DEBUG, _RT_CONSISTENT = 21, 0
_MAX_OBJECTS = 10_000
_MAX_RECENT_FILES = 128
# A program that execs every few milliseconds can be read only if its files are parsed already.
_recent_files: dict[object, ElfFile] = {}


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
    status = os.fstat(file)
    key = (mapping.path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    if elf := _recent_files.get(key):
        os.close(file)
    else:
        elf = _recent_files[key] = ElfFile(file, mapping.path)
        if len(_recent_files) > _MAX_RECENT_FILES:
            del _recent_files[next(iter(_recent_files))]
    return LoadedObject(mapping, elf, mapping.start - elf.code_address(mapping.offset))


def loaded_objects(process: Process, *, must_be_settled: bool = False) -> list[LoadedObject]:
    """In the order in which the loader looks symbols up: the program comes first.

    With `must_be_settled`, it raises NotReady while the loader is at work.
    """
    # The files are listed last, so that none that the loader had by then is missed.
    vector = process.auxiliary_vector()
    entry = vector.get(_AT_ENTRY, 0)
    code = (each for each in read_mappings(process) if each.start <= entry < each.end)
    program = next(iter(_load_all(process, code)), None)
    biases, is_settled = _link_map(process, program) if program else ([], bool(entry))
    if must_be_settled and not is_settled and vector.get(AT_BASE, 1):
        raise NotReady(process)
    rank = {bias: index for index, bias in enumerate(biases)}
    return sorted(
        _load_all(process, read_mappings(process)),
        key=lambda each: (each.bias + each.elf.entry != entry, rank.get(each.bias, len(rank))),
    )


def _load_all(process: Process, mappings: Iterable[Mapping]) -> list[LoadedObject]:
    objects: dict[tuple[int, int], LoadedObject] = {}
    for mapping in (each for each in mappings if each.is_code_file):
        with unless_out_of_descriptors(MalformedElf):
            loaded = load_object(process, mapping)
            objects.setdefault((mapping.inode, loaded.bias), loaded)
    return list(objects.values())


def _link_map(process: Process, program: LoadedObject) -> tuple[list[int], bool]:
    """The bias of each object, from the loader's list for debuggers; and whether that is whole."""
    biases: list[int] = []
    if not (dynamic := program.elf.segment("PT_DYNAMIC")):
        return biases, True
    with contextlib.suppress(OSError):
        read = AddressSpace(process.live_folder()).read
        size = min(dynamic.size, 2**16) // 16 * 16
        tags = dict(struct.iter_unpack("QQ", read(program.bias + dynamic.address, size)))
        if _DT_DEBUG not in tags:
            return biases, True
        link, state = struct.unpack("8xQ8xI", read(tags[_DT_DEBUG], 28))
        while link and len(biases) < _MAX_OBJECTS:
            bias, _, _, link = struct.unpack("4Q", read(link, 32))
            biases.append(bias)
        return biases, bool(biases) and state == _RT_CONSISTENT
    return biases, False

"""The dynamic loader's view of a process: which ELF files it has, where, and in what order."""

import contextlib
import ctypes
import os
from collections.abc import Iterable
from ctypes import c_int32, c_uint32, c_uint64

from tracer.binary.elf import ElfFile, MalformedElf, file_identity, open_regular
from tracer.errors import MemtraceError, unless_out_of_descriptors
from tracer.process.image.image import LoadedObject
from tracer.process.image.mappings import Mapping
from tracer.process.proc.address_space import AddressSpace, NotReady
from tracer.process.proc.mappings import mapped_file, read_mappings
from tracer.process.proc.process import Process
from tracer.structures import structure, word_pairs

AT_BASE, _AT_ENTRY = 7, 9
_DT_DEBUG, _RT_CONSISTENT = 21, 0
_Debug = structure("r_debug", r_version=c_int32, r_map=c_uint64, r_brk=c_uint64, r_state=c_uint32)
_LinkMap = structure("link_map", l_addr=c_uint64, l_name=c_uint64, l_ld=c_uint64, l_next=c_uint64)
_MAX_OBJECTS = 10_000
_MAX_RECENT_FILES = 128
# A program that execs every few milliseconds can be read only if its files are parsed already.
_recent_files: dict[object, ElfFile] = {}


def require_64_bit(process: Process) -> None:
    with (process.live_folder() / "exe").open("rb") as executable:
        if executable.read(5) == b"\x7fELF\x01":
            raise MemtraceError(
                f"{process} is a 32-bit program, and memtrace traces only 64-bit ones.",
                "Use valgrind or strace on it. `memtrace rss` works too.",
            )


def load_object(process: Process, mapping: Mapping) -> LoadedObject:
    if not (path := mapped_file(process.live_folder(), mapping)):
        raise PermissionError(mapping.path)
    file = open_regular(str(path))
    key = mapping.path, file_identity(file)
    if elf := _recent_files.get(key):
        os.close(file)
    else:
        elf = _recent_files[key] = ElfFile(file, mapping.path)
        if len(_recent_files) > _MAX_RECENT_FILES:
            del _recent_files[next(iter(_recent_files))]
    return LoadedObject(mapping, elf, mapping.start - elf.code_address(mapping.offset))


def loaded_objects(process: Process, *, must_be_settled: bool = False) -> list[LoadedObject]:
    """Returns the program and its libraries, in the order in which the loader looks symbols up.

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
        tags = word_pairs(read(program.bias + dynamic.address, size))
        if _DT_DEBUG not in tags:
            return biases, True
        debug = _Debug.from_buffer_copy(read(tags[_DT_DEBUG], ctypes.sizeof(_Debug)))
        link = debug.r_map
        while link and len(biases) < _MAX_OBJECTS:
            entry = _LinkMap.from_buffer_copy(read(link, ctypes.sizeof(_LinkMap)))
            biases.append(entry.l_addr)
            link = entry.l_next
        return biases, bool(biases) and debug.r_state == _RT_CONSISTENT
    return biases, False

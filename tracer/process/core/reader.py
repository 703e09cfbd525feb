"""Makes a process image of a core, from the kernel or from gcore."""

import contextlib
import ctypes
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS, ELF_MACHINE_NUMBER, MACHINE_NAME
from tracer.binary.elf import ElfFile, MalformedElf, open_regular
from tracer.capture.model.processes import ProcessInfo
from tracer.errors import MemtraceError, unless_out_of_descriptors
from tracer.kernel.uapi import ElfHeader, SegmentHeader
from tracer.process.core.memory import written_pages
from tracer.process.core.notes import Notes, read_notes
from tracer.process.image.image import LoadedObject, ProcessImage
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Checkpoint, Memory
from tracer.structures import array_in

_MAGIC = b"\x7fELF\x02\x01"
_CORE, _LOAD, _NOTE = 4, 1, 4
# With more segments, the first section's header has their number, at this offset.
_MANY_SEGMENTS, _COUNT_AT = 0xFFFF, 44
_MOST_SEGMENTS, _MOST_NOTE_BYTES, _MOST_FILES = 2**20, 2**28, 4096
_SYSTEM = ("/usr/", "/lib", "/etc/")
_AT_ENTRY, _AT_RANDOM = 9, 25


@dataclass(frozen=True)
class Core:
    """A core's process image, and what it lacks."""

    process: ProcessInfo
    image: ProcessImage
    # What the file should have had past its end.
    lost_bytes: int
    # The bytes of anonymous, writable mappings of which it was meant to have nothing.
    not_dumped: int
    # The mapped files for which nothing has the right build id.
    unmatched: Sequence[str]
    # The mapped files that the process may have written pointers to, and that the core lacks.
    data_files: Sequence[str]


def read_core(file: io.FileIO, name: str, folders: Sequence[Path], checkpoint: Checkpoint) -> Core:
    """`folders` may have the process's program and libraries."""
    size = os.fstat(file.fileno()).st_size
    headers = _segments(file, name)
    loads = sorted(
        (each for each in headers if each.p_type == _LOAD and each.p_vaddr < 2**ADDRESS_BITS),
        key=lambda each: each.p_vaddr,
    )
    kept = [max(0, min(each.p_filesz, size - each.p_offset)) // PAGE * PAGE for each in loads]
    ends = [0, *(each.p_vaddr + each.p_memsz for each in loads)]
    if sum(kept) > size or not all(
        end <= each.p_vaddr
        and each.p_filesz <= each.p_memsz <= 2**ADDRESS_BITS
        and (each.p_vaddr | each.p_memsz) % PAGE == 0
        for each, end in zip(loads, ends, strict=False)
    ):
        raise _refusal(f"{name} is damaged: its segments overlap, or are not whole pages")
    spans = [
        (each.p_offset, min(each.p_filesz, _MOST_NOTE_BYTES))
        for each in headers
        if each.p_type == _NOTE
    ]
    notes = read_notes(b"".join(os.pread(file.fileno(), n, at) for at, n in spans[:1] if at < size))

    pairs = list(zip(loads, kept, strict=True))
    segments = np.array([(each.p_vaddr, n, each.p_offset) for each, n in pairs if n], np.uint64)
    memory = written_pages(file, segments.reshape(-1, 3), checkpoint)
    mappings = _mappings(loads, notes)
    objects, unmatched = _objects(memory, mappings, notes, folders)
    return Core(
        notes.process,
        ProcessImage(
            mappings, _without_unchanged(memory, mappings, objects), notes.threads, objects
        ),
        max(
            0,
            max(
                (min(2**62, each.p_offset + each.p_filesz) for each in headers if each.p_filesz),
                default=0,
            )
            - size,
        ),
        sum(
            each.p_memsz
            for each in loads
            if each.p_flags & 2 and not each.p_filesz and each.p_vaddr not in notes.files
        ),
        unmatched,
        _data_files(memory, mappings, objects, {each.p_vaddr for each in loads}),
    )


def _segments(file: io.FileIO, name: str) -> list[Any]:
    start = os.pread(file.fileno(), ctypes.sizeof(ElfHeader), 0)
    header = ElfHeader.from_buffer_copy(start.ljust(ctypes.sizeof(ElfHeader), b"\0"))
    if not start.startswith(_MAGIC[:4]) or header.e_type != _CORE:
        raise _refusal(f"{name} is not a core file")
    if not start.startswith(_MAGIC) or header.e_machine != ELF_MACHINE_NUMBER:
        raise _refusal(f"{name} is not the core of a program for {MACHINE_NAME}")
    count, size = header.e_phnum, ctypes.sizeof(SegmentHeader)
    if count == _MANY_SEGMENTS:
        number = os.pread(file.fileno(), 4, header.e_shoff % 2**62 + _COUNT_AT)
        count = int.from_bytes(number, "little") or count
    if count > _MOST_SEGMENTS:
        raise _refusal(f"{name} has over {_MOST_SEGMENTS:,} segments")
    content = os.pread(file.fileno(), count * size, header.e_phoff % 2**62)
    if not count or len(content) < count * size:
        raise _refusal(f"{name} ends before its list of segments does")
    return list(array_in(SegmentHeader, content))


def _mappings(loads: Sequence[Any], notes: Notes) -> list[Mapping]:
    """gcore has no segment for a file's code and constants."""
    found = {start: (end, "r-xp") for start, (end, _, _) in notes.files.items()}
    for each in loads:
        flags = (
            letter if each.p_flags & bit else "-"
            for letter, bit in zip("rwx", (4, 2, 1), strict=True)
        )
        found[each.p_vaddr] = each.p_vaddr + each.p_memsz, "".join(flags) + "p"
    mappings: list[Mapping] = []
    for start, (end, permissions) in sorted(found.items()):
        _, offset, path = notes.files.get(start, (0, 0, ""))
        inode = int(bool(path))
        if start <= notes.auxiliary_vector.get(_AT_RANDOM, -1) < end and not path:
            path = "[stack]"
        if start >= (mappings[-1].end if mappings else PAGE) and (start | end) % PAGE == 0:
            mappings.append(Mapping(start, end, permissions, offset, "", inode, path))
    return mappings


def _objects(
    memory: Memory, mappings: Sequence[Mapping], notes: Notes, folders: Sequence[Path]
) -> tuple[list[LoadedObject], list[str]]:
    """A core has the first page of each ELF file, with its segments and its build id."""
    objects, unmatched = [], []
    for each in [each for each in mappings if each.inode and not each.offset][:_MOST_FILES]:
        with unless_out_of_descriptors(MalformedElf):
            dumped = ElfFile.from_bytes(memory.read(each.start, PAGE), each.path)
            loads = [s.address - s.offset for s in dumped.segments if s.kind == "PT_LOAD"]
            if loads and any(segment.is_code for segment in dumped.segments):
                if not (whole := _matching_file(dumped, each, folders)):
                    unmatched.append(each.name)
                objects.append(LoadedObject(each, whole or dumped, each.start - loads[0]))
    entry = notes.auxiliary_vector.get(_AT_ENTRY)
    return sorted(objects, key=lambda each: each.bias + each.elf.entry != entry), unmatched


def _without_unchanged(
    memory: Memory, mappings: Sequence[Mapping], objects: Sequence[LoadedObject]
) -> Memory:
    """Leaves out the pages that are still a file's own, whose constants may look like pointers."""
    files, unchanged = {each.mapping.path: each.elf for each in objects}, []
    for each in (each for each in mappings if each.path in files):
        first, last = memory.pages.searchsorted(np.array([each.start, each.end], np.uint64))
        for page in memory.pages[first:last].tolist():
            with contextlib.suppress(MalformedElf):
                if files[each.path].read(each.offset + page - each.start, PAGE) == memory.read(
                    page, PAGE
                ):
                    unchanged.append(page)
    return memory.among(
        np.setdiff1d(memory.pages, np.array(unchanged, np.uint64), assume_unique=True)
    )


def _data_files(
    memory: Memory, mappings: Sequence[Mapping], objects: Sequence[LoadedObject], listed: set[int]
) -> list[str]:
    """gcore does not say whether such a mapping was writable. The system's own files are not."""
    code = {each.mapping.path for each in objects}
    return [
        each.path
        for each in mappings
        if each.inode and each.path not in code and not memory.read(each.end - 1, 1)
        if ("w" in each.permissions if each.start in listed else not each.path.startswith(_SYSTEM))
    ]


def _matching_file(dumped: ElfFile, mapping: Mapping, folders: Sequence[Path]) -> ElfFile | None:
    """With no build id, the first page itself has to match."""
    places = (f"{folder}/{name}" for folder in folders for name in (mapping.name, mapping.path))
    for path in (*places, mapping.path):
        with contextlib.suppress(OSError, MalformedElf):
            found = ElfFile(open_regular(path), mapping.path)
            if dumped.build_id:
                if found.build_id == dumped.build_id:
                    return found
            elif found.read(0, dumped.size) == dumped.read(0, dumped.size):
                return found
    return None


def _refusal(cause: str) -> MemtraceError:
    return MemtraceError(
        f"{cause}.", "Give a core from the kernel, from systemd-coredump or from gcore."
    )

"""An ELF file's segments and sections. The file is untrusted, and may change while it is open."""

import functools
import mmap
import os
import stat
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from elftools.elf.structs import ELFStructs

from tracer.arch.cpu import (
    ELF_MACHINE,
    R_ABSOLUTE,
    R_GLOB_DAT,
    R_IRELATIVE,
    R_JUMP_SLOT,
    R_RELATIVE,
)
from tracer.binary.symbols import SymbolTable
from tracer.imports import only_what_is_used
from tracer.libc import memfd_create

MAX_READ_BYTES = 512 * 2**20
_MAX_HEADERS = 4096
_MAGIC = b"\x7fELF\x02\x01"
_PF_X, _PF_W = 1, 2
_NT_GNU_BUILD_ID = 3
_RELOCATION = np.dtype([("address", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


FileIdentity = tuple[int, int, int, int]


class MalformedElf(Exception):
    """The file is not an ELF file that can be read."""


@dataclass(frozen=True)
class Region:
    """A segment or a section."""

    kind: str
    offset: int
    address: int
    size: int
    flags: int = 0
    link: int = 0
    memory_size: int = 0

    @property
    def is_code(self) -> bool:
        return self.kind == "PT_LOAD" and bool(self.flags & _PF_X)

    @property
    def is_data(self) -> bool:
        return self.kind == "PT_LOAD" and bool(self.flags & _PF_W)


def open_regular(path: str) -> int:
    """Opens a path that a target controls. Merely opening a FIFO or a device can have effects."""
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(f"{path} is not a regular file")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def file_identity(descriptor: int) -> FileIdentity:
    """Returns a key that changes when the file is replaced or written to."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@functools.cache
def _layouts() -> Any:
    with only_what_is_used():
        layouts = ELFStructs(little_endian=True, elfclass=64)
        layouts.create_basic_structs()
        layouts.create_advanced_structs(e_machine=ELF_MACHINE)
    return layouts


class ElfFile:
    """Owns the descriptor. It reads and never maps: a file cut short would raise SIGBUS."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.fd = descriptor
        self.path = path
        self.size = os.fstat(descriptor).st_size
        header = self.read(0, _layouts().Elf_Ehdr.sizeof())
        if not header.startswith(_MAGIC):
            raise MalformedElf(f"{path} is not a 64-bit ELF file")
        self._header = _layouts().Elf_Ehdr.parse(header)
        self.entry: int = self._header.e_entry
        self.segments = [
            Region(str(h.p_type), h.p_offset, h.p_vaddr, h.p_filesz, h.p_flags, 0, h.p_memsz)
            for h in self._table(_layouts().Elf_Phdr, self._header.e_phoff, self._header.e_phnum)
        ]

    @classmethod
    def from_bytes(cls, content: bytes, path: str) -> ElfFile:
        descriptor = memfd_create("elf")
        os.write(descriptor, content)
        return cls(descriptor, path)

    def __del__(self) -> None:
        os.close(self.fd)

    @property
    def identity(self) -> FileIdentity:
        return file_identity(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        if offset >= 0 and 0 <= size <= min(MAX_READ_BYTES, self.size - offset):
            content = os.pread(self.fd, size, offset)
            if len(content) == size:
                return content
        raise MalformedElf(f"{self.path} has no {size} bytes at offset {offset}")

    def read_at(self, address: int, size: int) -> bytes:
        """Reads by address, up to the end of the segment."""
        load = self.load_at(address)
        size = min(size, load.address + load.size - address)
        return self.read(address - load.address + load.offset, size)

    def contents(self, name: str) -> bytes:
        """A section's bytes, or none if it is absent or damaged."""
        return self._contents(self.section(name))

    def relocated_words(self, segment: Region) -> NDArray[np.uint64]:
        """Its aligned words, with the pointers as they would be if it were loaded with no bias."""
        skipped = -segment.address % 8
        content = self.read(segment.offset + skipped, (segment.size - skipped) & ~7)
        words = np.frombuffer(content, np.uint64).copy()
        entries = self._relocations(".rela.dyn", ".rela")
        index = (entries["address"] - np.uint64(segment.address + skipped)) // np.uint64(8)
        applies = (entries["type"] == R_RELATIVE) & (index < len(words))
        words[index[applies]] = entries["addend"][applies]
        return words

    def segment(self, kind: str) -> Region | None:
        return next((segment for segment in self.segments if segment.kind == kind), None)

    def section(self, name: str) -> Region | None:
        found = next((region for each, region in self._sections if each == name), None)
        return found if found and found.kind != "SHT_NOBITS" else None

    def load_at(self, address: int) -> Region:
        for load in self.segments:
            if load.kind == "PT_LOAD" and 0 <= address - load.address < load.size:
                return load
        raise MalformedElf(f"{self.path} has nothing at address {address:#x}")

    def offset_of(self, address: int) -> int:
        load = self.load_at(address)
        return address - load.address + load.offset

    def code_address(self, offset: int) -> int:
        """The address of a file offset that is mapped as code, padding to whole pages included."""
        for load in self.segments:
            first_page = load.offset - load.offset % mmap.PAGESIZE
            if load.is_code and first_page <= offset <= load.offset + load.size:
                return offset - load.offset + load.address
        raise MalformedElf(f"{self.path} has no code at offset {offset:#x}")

    def is_lazy_slot(self, address: int) -> bool:
        """Whether the loader binds this slot lazily.

        Until its first call, such a slot points back into the file's own code.
        """
        table = self.section(".got.plt")
        return bool(table and 0 <= address - table.address < table.size)

    @functools.cached_property
    def build_id(self) -> str | None:
        notes = self.contents(".note.gnu.build-id") or b"".join(
            self._contents(each)
            for each in self.segments
            if each.kind == "PT_NOTE" and each.size < 4096
        )
        at = notes.find(struct.pack("<I4s", _NT_GNU_BUILD_ID, b"GNU"))
        if at < 8:
            return None
        size = int.from_bytes(notes[at - 4 : at], "little")
        return notes[at + 8 : at + 8 + min(size, 64)].hex() or None

    @functools.cached_property
    def exports(self) -> SymbolTable:
        return self._symbol_table(".dynsym")

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        """The full symbol table, which is empty if the file was stripped."""
        return self._symbol_table(".symtab")

    @functools.cached_property
    def imports(self) -> dict[int, str]:
        """The symbol that the loader puts into each slot of the global offset table, or pointer."""
        entries = self._relocations(".rela.plt", ".rela.dyn")
        # The loader ignores the addend of a slot. With `-z mark-plt`, it marks the slot's stub.
        is_slot = np.isin(entries["type"], (R_GLOB_DAT, R_JUMP_SLOT))
        slots = entries[is_slot | (entries["type"] == R_ABSOLUTE) & (entries["addend"] == 0)]
        names = self.exports.names_of(slots["symbol"])
        return dict(zip(slots["address"].tolist(), names, strict=True))

    @functools.cached_property
    def call_slots(self) -> set[int]:
        """The slots of `imports` that only the file's stubs read, to jump through them."""
        return self._relocated(R_JUMP_SLOT)

    @functools.cached_property
    def address_slots(self) -> set[int]:
        """The slots of `imports` that its code may read for any purpose.

        The rest are its variables.
        """
        return self._relocated(R_GLOB_DAT)

    @functools.cached_property
    def indirect_slots(self) -> dict[int, int]:
        """The slots that a function of this file fills at the start, and that function."""
        entries = self._relocations(".rela.plt", ".rela.dyn")
        slots = entries[entries["type"] == R_IRELATIVE]
        return dict(zip(slots["address"].tolist(), slots["addend"].tolist(), strict=True))

    @functools.cached_property
    def _sections(self) -> list[tuple[str, Region]]:
        """A program runs without its section headers, so damaged ones count as absent."""
        try:
            headers = self._table(_layouts().Elf_Shdr, self._header.e_shoff, self._header.e_shnum)
            strings = headers[self._header.e_shstrndx]
            names = self.read(strings.sh_offset, min(strings.sh_size, 2**20))
        except MalformedElf, IndexError:
            return []
        return [
            (
                names[h.sh_name : h.sh_name + 64].partition(b"\0")[0].decode(errors="replace"),
                Region(str(h.sh_type), h.sh_offset, h.sh_addr, h.sh_size, h.sh_flags, h.sh_link),
            )
            for h in headers
        ]

    def _relocated(self, kind: int) -> set[int]:
        entries = self._relocations(".rela.plt", ".rela.dyn")
        return set(entries["address"][entries["type"] == kind].tolist())

    def _relocations(self, *sections: str) -> NDArray[Any]:
        content = b"".join(map(self.contents, sections))
        return np.frombuffer(content, _RELOCATION, len(content) // _RELOCATION.itemsize)

    def _table(self, layout: Any, offset: int, count: int) -> list[Any]:
        if count > _MAX_HEADERS:
            raise MalformedElf(f"{self.path} has {count} headers")
        size = layout.sizeof()
        content = self.read(offset, size * count)
        return [layout.parse(content[at : at + size]) for at in range(0, len(content), size)]

    def _contents(self, region: Region | None) -> bytes:
        try:
            return self.read(region.offset, region.size) if region else b""
        except MalformedElf:
            return b""

    def _symbol_table(self, name: str) -> SymbolTable:
        table = self.section(name)
        if not table or table.link >= len(self._sections):
            return SymbolTable(b"", b"")
        return SymbolTable(self._contents(table), self._contents(self._sections[table.link][1]))

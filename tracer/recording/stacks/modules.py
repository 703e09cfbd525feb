"""The code files that the unwinder knows, and their tables in the kernel."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tracer.abi import const, struct
from tracer.binary.elf import ElfFile, MalformedElf, open_regular
from tracer.binary.symbolizer import ModuleNames
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.stacks import ANONYMOUS_CODE, NOT_CODE
from tracer.errors import unless_out_of_descriptors
from tracer.process.proc.mappings import open_mapped_file, read_mappings
from tracer.process.proc.process import DELETED, Process
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.unwind_table import load_table

_VDSO = "[vdso]"
_PACKAGED = ("/usr/lib", "/lib", "/usr/bin", "/usr/sbin")
_LARGEST_COPY, _MAX_COPIED_BYTES = 2**24, 2**26


@dataclass(frozen=True)
class Module:
    """One code file, by the number that the unwinder's frames carry."""

    number: int
    name: str
    # None if the file could not be read.
    names: ModuleNames | None = None
    folder: str | None = None


_ANONYMOUS = Module(const.MODULE_ANONYMOUS, ANONYMOUS_CODE)


class Modules:
    """Loads each code file's unwind table into the kernel when a process first needs it."""

    def __init__(self, kernel: KernelChannel) -> None:
        self._kernel = kernel
        self.by_number = [Module(const.MODULE_NOT_CODE, NOT_CODE), _ANONYMOUS]
        self._by_key: dict[bytes, Module] = {}
        self._unopened: dict[str, Module] = {}
        self._versions: dict[int, tuple[int, int]] = {}
        self._overwritten: dict[int, Module] = {}
        self._used_words = self._copied_bytes = 0
        self._without_room: list[Module] = []
        # The targets' file systems, which stay open after the targets have gone.
        self._roots: dict[tuple[int, str], str] = {}
        # Called for each file, just before the unwinder starts to use it.
        self.on_load: Callable[[int, ModuleNames], None] = lambda number, names: None
        self._add_vdso()

    def load_process(self, process: Process) -> list[Any]:
        """Loads every file that it runs code from. Returns a struct mapping for each."""
        folder = process.live_folder()
        self._remember_root(folder)
        found = []
        for mapping in read_mappings(process):
            if mapping.is_code_file:
                with unless_out_of_descriptors(ValueError):
                    file = open_mapped_file(folder, mapping.start, mapping.end)
                    with os.fdopen(file, "rb", 0):
                        key = self._kernel.identify(file).key
                        if bytes(key) not in self._by_key:
                            self._add(key, mapping.path, os.dup(file))
                    found.append(struct.mapping(mapping.start, mapping.end, mapping.offset, key))
        return found

    def module_of(self, pid: int, mapping: Any) -> Module:
        """The module of a struct mapping, which the process may have lost since."""
        if not mapping.key.inode:
            return _ANONYMOUS
        if known := self._by_key.get(bytes(mapping.key)):
            return known

        link = f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}"
        # Each way to open it, with its path. Another file may have taken its address by now.
        path, is_mapped = self._kernel.path(mapping.dentry, mapping.mount), False
        candidates = []
        with contextlib.suppress(OSError):
            linked = str(Path(link).readlink()).removesuffix(DELETED)
            self._remember_root(Path(f"/proc/{pid}"))
            candidates.append((link, linked))
            now = self._kernel.describe(Path(f"/proc/{pid}"), mapping.start).mapping
            if is_mapped := bytes(now.key) == bytes(mapping.key):
                path = linked
        candidates += [(f"{root}/{path}", path) for root in self._search_roots()]
        for candidate, name in candidates:
            with (
                contextlib.suppress(OSError, ValueError),
                os.fdopen(open_regular(candidate), "rb", 0) as file,
            ):
                found = self._kernel.identify(file.fileno())
                if (found.key.number, found.key.version) == (
                    mapping.key.number,
                    mapping.key.version,
                ):
                    return self._add(mapping.key, name, os.dup(file.fileno()))
        if is_mapped:
            return self._add(mapping.key, path, None)
        # The next process that maps this file may live long enough to lend it.
        if path not in self._unopened:
            self._unopened[path] = self._number(path, None)
        return self._unopened[path]

    def is_overwritten(self, module: Module) -> bool:
        """The file's names are then those of another build."""
        if module.names and _version(module.names.elf) != self._versions[module.number]:
            self._overwritten[module.number] = module
        return module.number in self._overwritten

    def notes(self) -> list[Caveat]:
        """Which modules' frames are poorer than they could be, and why."""
        # A memfd holds generated code, such as the gate of --fast, which need not be ELF.
        loaded = self.by_number[const.MODULE_FIRST_FILE :]
        files = [each for each in loaded if each.names or not each.name.startswith("memfd:")]
        problems = {
            CaveatKind.NOT_ELF: [each for each in files if not each.names],
            CaveatKind.DAMAGED_DEBUG_INFO: [e for e in files if e.names and e.names.is_damaged],
            CaveatKind.FILE_OVERWRITTEN: list(self._overwritten.values()),
            CaveatKind.NO_ROOM_FOR_TABLE: self._without_room,
        }
        return [
            Caveat(kind, name=each.name) for kind, modules in problems.items() for each in modules
        ]

    def _search_roots(self) -> list[str]:
        return [*self._roots.values(), "/"]

    def _remember_root(self, folder: Path) -> None:
        identity = (folder / "root").stat().st_ino, str((folder / "ns/mnt").readlink())
        if identity not in self._roots:
            self._roots[identity] = f"/proc/self/fd/{os.open(folder / 'root', os.O_PATH)}"

    def _add_vdso(self) -> None:
        """Loads the table of the vDSO, which is the same in every 64-bit process."""
        own = Process(os.getpid())
        for mapping in read_mappings(own):
            if mapping.path == _VDSO:
                elf = ElfFile.from_bytes(own.read(mapping.start, mapping.size), _VDSO)
                self._add(struct.file_key(const.INODE_VDSO), _VDSO, os.dup(elf.fd))

    def _add(self, key: Any, path: str, file: int | None) -> Module:
        names = None
        with contextlib.suppress(MalformedElf, OSError):
            if file is not None:
                elf, parts = self._lasting(ElfFile(file, path)), PurePosixPath(path)
                names = ModuleNames(elf, parts.name, self._search_roots(), _folder(path))
        module = self._by_key[bytes(key)] = self._number(path, names)
        if module.names:
            self._versions[module.number] = _version(module.names.elf)
            self._upload(module.number, module.names.elf)
            self.on_load(module.number, module.names)
        with contextlib.suppress(OSError):
            self._kernel.maps["modules"].set(key, ctypes.c_uint32(module.number))
        return module

    def _lasting(self, elf: ElfFile) -> ElfFile:
        """Frames are named late. A package replaces its files, but `cp` writes over them."""
        size = _version(elf)[0]
        is_small = size <= min(_LARGEST_COPY, _MAX_COPIED_BYTES - self._copied_bytes)
        if not is_small or elf.path.startswith(_PACKAGED) or elf.segment("PT_INTERP"):
            return elf
        self._copied_bytes += size
        return ElfFile.from_bytes(os.pread(elf.fd, size, 0), elf.path)

    def _number(self, path: str, names: ModuleNames | None) -> Module:
        if len(self.by_number) == const.MAX_MODULES:
            return _ANONYMOUS
        self.by_number.append(
            Module(len(self.by_number), PurePosixPath(path).name, names, _folder(path))
        )
        return self.by_number[-1]

    def _upload(self, number: int, elf: ElfFile) -> None:
        table, start = load_table(elf), self._used_words
        if start + len(table.words) > const.MAX_TABLE_WORDS:
            self._without_room.append(self.by_number[number])
            return
        self._used_words += len(table.words)
        skipped = start * 8 % mmap.PAGESIZE
        shared = self._kernel.maps["table_words"]
        with shared.memory(start * 8 - skipped, skipped + table.words.nbytes) as memory:
            memory[skipped:] = table.words.view(np.uint8).data
        self._kernel.maps["tables"].set(ctypes.c_uint32(number), struct.table(start, table.rows))


def _folder(path: str) -> str | None:
    return str(PurePosixPath(path).parent) if path.startswith("/") else None


def _version(elf: ElfFile) -> tuple[int, int]:
    status = os.fstat(elf.fd)
    return status.st_size, status.st_mtime_ns

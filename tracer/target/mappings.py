"""What a process has mapped, and the files behind its mappings."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tracer.binary.elf import open_regular
from tracer.target.process import DELETED, Process, read_text

# glibc's arenas, other than the first, grow in regions that are aligned to this.
GLIBC_ARENA_ALIGNMENT = 2**26
IO_URING = "anon_inode:[io_uring]"
_FILES_IN_DEV = ("/dev/zero", "/dev/shm/", "/dev/hugepages", "/dev/mqueue/")
_SHARED_MEMORY = ("/dev/shm/", "/dev/zero", "/memfd:", "/SYSV", "[anon_shmem")
_LINE = re.compile(r"^(\w+)-(\w+) (\S+) (\w+) (\S+) (\d+) *(.*)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Mapping:
    start: int
    end: int
    permissions: str
    offset: int
    device: str
    inode: int
    path: str

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_code_file(self) -> bool:
        return "x" in self.permissions and self.inode != 0

    @property
    def is_private(self) -> bool:
        return self.permissions[3] == "p"

    @property
    def is_shared_memory(self) -> bool:
        return self.path.startswith(_SHARED_MEMORY)

    @property
    def is_device(self) -> bool:
        """To read its memory may have effects."""
        return self.path.startswith("/dev/") and not self.path.startswith(_FILES_IN_DEV)

    @property
    def is_io_uring(self) -> bool:
        return self.path == IO_URING

    def guards(self, above: "Mapping") -> bool:
        """Whether it is inaccessible and lies just below, as the guard of a thread's stack does."""
        return self.end == above.start and self.permissions.startswith("---")

    @property
    def name(self) -> str:
        return Path(self.path).name


def parse_mappings(text: str) -> list[Mapping]:
    return [
        Mapping(
            int(start, 16),
            int(end, 16),
            permissions,
            int(offset, 16),
            device,
            int(inode),
            path.removesuffix(DELETED),
        )
        for start, end, permissions, offset, device, inode, path in _LINE.findall(text)
    ]


def read_mappings(process: Process) -> list[Mapping]:
    return parse_mappings(read_text(process.live_folder() / "maps"))


def open_mapped_file(folder: Path, start: int, end: int) -> int:
    """Opens the very file that is mapped, even if it was replaced or is in another namespace."""
    return open_regular(os.fspath(folder / f"map_files/{start:x}-{end:x}"))

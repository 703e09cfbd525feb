"""One mapping of a process's memory."""

from dataclasses import dataclass
from pathlib import Path

IO_URING, AIO_RING = "anon_inode:[io_uring]", "/[aio]"
_FILES_IN_DEV = ("/dev/zero", "/dev/shm/", "/dev/hugepages", "/dev/mqueue/")
_SHARED_MEMORY = ("/dev/shm/", "/dev/zero", "/memfd:", "/SYSV", "[anon_shmem")


@dataclass(frozen=True, slots=True)
class Mapping:
    """One line of /proc/PID/maps."""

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
        """Whether it maps a device, so that a read may have effects."""
        return self.path.startswith("/dev/") and not self.path.startswith(_FILES_IN_DEV)

    @property
    def is_io_uring(self) -> bool:
        return self.path == IO_URING

    def guards(self, above: Mapping) -> bool:
        """Whether it is inaccessible and lies just below, as the guard of a thread's stack does."""
        return self.end == above.start and self.permissions.startswith("---")

    @property
    def name(self) -> str:
        return Path(self.path).name

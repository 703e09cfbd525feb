"""The memory that a process has between two execs."""

import os
from pathlib import Path

from tracer.errors import MemtraceError


class NotReady(MemtraceError):
    """The process is in an exec, or its loader is at work. A later try should succeed."""

    def __init__(self, process: object) -> None:
        super().__init__(
            f"{process} keeps calling exec, or is still loading its libraries.",
            "Try again when it has settled, or launch it with `-- COMMAND`.",
        )

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return MemtraceError, (self.cause, self.remedy)


class AddressSpace:
    """After an exec, every read and write fails. None can reach the new program by mistake."""

    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder / "mem", os.O_RDWR)

    def __del__(self) -> None:
        if hasattr(self, "_fd"):
            os.close(self._fd)

    @property
    def is_current(self) -> bool:
        """The kernel gives no bytes once the memory is gone, and an error if it is not mapped."""
        try:
            return bool(os.pread(self._fd, 1, 0))
        except OSError:
            return True

    def read(self, address: int, size: int) -> bytes:
        data = os.pread(self._fd, size, address) if 0 <= address < 2**63 - size else b""
        if len(data) < size:
            raise OSError(f"cannot read {size} bytes at {address:#x}")
        return data

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._fd, data, address) < len(data):
            raise OSError(f"cannot write {len(data)} bytes at {address:#x}")

    def write_word(self, address: int, value: int) -> None:
        self.write(address, value.to_bytes(8, "little"))

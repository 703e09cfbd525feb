"""Reads the kernel's structures by the names of their members. No lock is taken, so a structure
may change or go at any moment: callers bound their loops, and check what they find.
"""

import errno
import functools
import itertools
import mmap
from collections.abc import Iterator
from pathlib import Path

from tracer.abi import const
from tracer.arch.cpu import DIRECT_MAP_ALIGNMENT
from tracer.kernel.btf import running_kernel_types
from tracer.kernel.programs import TRACEPOINT, Programs

_MAX_GIGABYTES = 2**14
_MAX_LIST_ITEMS = 1_000_000


class UnknownLayout(OSError):
    """This kernel has no such type or member."""


@functools.cache
def find_offset(*members: str) -> int | None:
    """Returns the offset of the first `type.member` that this kernel has.

    A type alone gives its size.
    """
    types = running_kernel_types()
    found = (
        types.offset(*each.split(".")) if "." in each else types.size(each) for each in members
    )
    return next((each for each in found if each is not None), None)


def offset(*members: str) -> int:
    if (found := find_offset(*members)) is None:
        raise UnknownLayout(members[0])
    return found


def field(content: bytes, member: str, size: int = 8) -> int:
    """Reads one member from a copy of the whole structure."""
    return int.from_bytes(content[offset(member) :][:size], "little")


class KernelMemory:
    """Its programs must include memory/peek.c. Every method raises OSError if it cannot read."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._copy = programs.maps["peeked"].memory(0, const.PEEK_BYTES)
        self._known_page: tuple[int, int] | None = None
        programs.load("query_bytes", TRACEPOINT)

    def read(self, address: int, size: int) -> bytes:
        parts = []
        for at in range(address, address + size, const.PEEK_BYTES):
            part = min(const.PEEK_BYTES, address + size - at)
            if not self._programs.run("query_bytes", at, part):
                raise OSError(errno.EFAULT, "cannot read the kernel's memory")
            parts.append(self._copy[:part])
        return b"".join(parts)

    def words(self, address: int, count: int) -> list[int]:
        return memoryview(self.read(address, 8 * count)).cast("Q").tolist()

    def whole(self, address: int, kind: str) -> bytes:
        return self.read(address, offset(kind))

    def follow(self, address: int, *members: str) -> int:
        """Each member is a pointer in the structure that the one before points to."""
        for member in members:
            (address,) = self.words(address + offset(member), 1)
        return address

    def task(self, folder: Path) -> int:
        if not self._programs.query("query_task_address", folder, 0):
            raise ProcessLookupError(folder)
        return int.from_bytes(self._copy[:8], "little")

    def links(self, head: int) -> Iterator[int]:
        """Yields the address of each link of a circular list whose links start with `next`."""
        link = head
        for _ in range(_MAX_LIST_ITEMS):
            if (link := self.words(link, 1)[0]) == head:
                return
            yield link
        raise OSError(errno.ELOOP, "a list has no end")

    def page_address(self, page: int) -> int:
        """Where the memory that a struct page describes is mapped."""
        self._known_page = known, address = self._known_page or self._find_own_page(page)
        return address + (page - known) // offset("page") * mmap.PAGESIZE

    def _find_own_page(self, near: int) -> tuple[int, int]:
        """A kernel may hide where its maps start. But the struct page of memtrace's top page table
        points back at its mm_struct, and is known but for the gigabyte that it describes.
        """
        mm = self.follow(self.task(Path("/proc/self")), "task_struct.mm")
        table, size = self.follow(mm, "mm_struct.pgd"), offset("page")
        stride = DIRECT_MAP_ALIGNMENT // mmap.PAGESIZE * size
        first = near - near % stride + table % DIRECT_MAP_ALIGNMENT // mmap.PAGESIZE * size
        for distance, sign in itertools.product(range(_MAX_GIGABYTES), (1, -1)):
            page = first + sign * distance * stride
            is_mapped = self._programs.run("query_bytes", page, size)
            if is_mapped and mm in memoryview(self._copy[:size]).cast("Q"):
                return page, table
        raise UnknownLayout("page")

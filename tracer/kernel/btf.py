"""Sizes and member offsets of the running kernel's structs, from its BTF.

libbpf can read BTF too, but refuses a kernel that has a kind of type newer than itself. This
reader is small enough to know every kind.
"""

import functools
import hashlib
import marshal
import sys
from collections.abc import Iterator
from pathlib import Path

from tracer.cache import cached
from tracer.errors import MemtraceError
from tracer.kernel.uapi import BtfHeader

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

_STRUCT, _UNION, _TYPEDEF = 4, 5, 8
_ALIASES = {_TYPEDEF, 9, 10, 11, 18}
# The words that follow a type's three common ones, by kind: a fixed number, and some a member.
_FIXED_WORDS = {1: 1, 3: 3, 14: 1, 17: 1}
_MEMBER_WORDS = {4: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}
_LAST_KIND = 19


class KernelTypes:
    """The structs in a kernel's BTF."""

    def __init__(self, btf: bytes) -> None:
        header = BtfHeader.from_buffer_copy(btf)
        body = memoryview(btf)[header.hdr_len :]
        self._names = bytes(body[header.str_off :][: header.str_len])
        self._words = body[header.type_off :][: header.type_len].cast("I")
        # Where each type starts, and the number of each name. A scan needs them at short notice.
        key = hashlib.sha256(btf + Path(__file__).read_bytes()).hexdigest() + sys.version
        index = marshal.loads(cached("btf", key, lambda: marshal.dumps(self._index())))
        self._starts: list[int] = index[0]
        self._by_name: dict[bytes, int] = index[1]

    def _index(self) -> tuple[list[int], dict[bytes, int]]:
        starts, at = [0], 0
        by_name: dict[bytes, int] = {}
        while at < len(self._words):
            kind, members = self._words[at + 1] >> 24 & 31, self._words[at + 1] & 0xFFFF
            if kind > _LAST_KIND:
                raise MemtraceError(
                    f"This kernel's BTF has a kind of type ({kind}) that memtrace does not know.",
                    "Install a newer memtrace.",
                )
            if kind in (_STRUCT, _UNION, _TYPEDEF):
                by_name.setdefault(self._name(self._words[at]), len(starts))
            starts.append(at)
            at += 3 + _FIXED_WORDS.get(kind, 0) + _MEMBER_WORDS.get(kind, 0) * members
        return starts, by_name

    def size(self, name: str) -> int | None:
        number = self._by_name.get(name.encode())
        return None if number is None else self._words[self._resolve(number) + 2]

    def offset(self, name: str, member: str) -> int | None:
        number = self._by_name.get(name.encode())
        return None if number is None else dict(self._members(number)).get(member.encode())

    def _name(self, offset: int) -> bytes:
        return self._names[offset : self._names.index(0, offset)]

    def _resolve(self, number: int) -> int:
        at = self._starts[number]
        while self._words[at + 1] >> 24 & 31 in _ALIASES:
            at = self._starts[self._words[at + 2]]
        return at

    def _members(self, number: int) -> Iterator[tuple[bytes, int]]:
        """Each member's name and byte offset, with those of anonymous members."""
        at = self._resolve(number)
        info = self._words[at + 1]
        if info >> 24 & 31 not in (_STRUCT, _UNION):
            return
        for start in range(at + 3, at + 3 + 3 * (info & 0xFFFF), 3):
            name, member_type, bits = self._words[start : start + 3]
            # With the kind flag, the top byte holds a bit field's width.
            offset = (bits & 0xFFFFFF if info >> 31 else bits) // 8
            if name:
                yield self._name(name), offset
            else:
                for inner, inner_offset in self._members(member_type):
                    yield inner, offset + inner_offset


@functools.cache
def running_kernel_types() -> KernelTypes:
    return KernelTypes(KERNEL_BTF.read_bytes())

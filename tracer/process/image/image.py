"""The process image: all that the walk of a heap and the search for pointers may look at."""

import bisect
import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import Registers
from tracer.arrays import Span, Words
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Memory, is_touched


@dataclass(frozen=True)
class LoadedObject:
    """A program or library in a process. Adding `bias` to a symbol's value gives its address."""

    mapping: Mapping
    elf: ElfFile
    # What is added to an address in the file to get the address in the process.
    bias: int


@dataclass(frozen=True)
class ThreadState:
    """What a thread's registers hold."""

    tid: int
    sp: int
    thread_pointer: int
    # The values that the thread may still use.
    values: Words
    is_in_call: bool

    @classmethod
    def of(cls, tid: int, registers: Registers, vectors: bytes = b"") -> ThreadState:
        values = np.array(registers.live_values, np.uint64)
        wide = np.frombuffer(vectors, np.uint64, len(vectors) // 8)
        return cls(
            tid,
            registers.sp,
            registers.thread_pointer,
            np.concatenate((values, wide)),
            registers.is_in_call,
        )


@dataclass(frozen=True)
class ProcessImage:
    """A process's mappings, memory, threads and ELF files."""

    mappings: Sequence[Mapping]
    memory: Memory
    threads: Sequence[ThreadState]
    # In the order in which the loader looks symbols up.
    objects: Sequence[LoadedObject]

    def mapping_at(self, address: int) -> Mapping | None:
        at = bisect.bisect(self.mappings, address, key=lambda each: each.start)
        return self.mappings[at - 1] if at and address < self.mappings[at - 1].end else None

    def object_at(self, address: int) -> LoadedObject | None:
        """Returns the file that has this address in one of its segments."""
        for each in self.objects:
            for segment in each.elf.segments:
                offset = address - each.bias - segment.address
                if segment.kind == "PT_LOAD" and 0 <= offset < segment.memory_size:
                    return each
        return None

    def read_constant(self, address: int, size: int) -> bytes:
        """Reads what may still be only in a file, so that no page is brought into the process."""
        if is_touched(self.memory, address):
            count = min(size, PAGE - address % PAGE)
            content = self.memory.read(address, count)
            is_done = count == size or len(content) < count
            return (
                content if is_done else content + self.read_constant(address + count, size - count)
            )
        with contextlib.suppress(MalformedElf):
            if owner := self.object_at(address):
                return owner.elf.read_at(address - owner.bias, size)
        return b""

    def read_string(self, address: int, most: int = 1024) -> bytes:
        """Returns a C string, or nothing if it does not end in time."""
        text, end, _ = self.read_constant(address, most).partition(b"\0")
        return text if end else b""


def variable_spans(objects: Iterable[LoadedObject]) -> list[Span]:
    """Returns where the globals are, from the start of the first page of each."""
    return [
        (start - start % PAGE, start + segment.memory_size)
        for each in objects
        for segment in each.elf.segments
        if segment.is_data
        for start in [each.bias + segment.address]
    ]

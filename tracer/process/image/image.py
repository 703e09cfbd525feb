"""The process image: all that the walk of a heap and the search for pointers may look at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import Registers
from tracer.arrays import Words
from tracer.binary.elf import ElfFile
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import Memory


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

"""What a core says about its process, beside the memory. linux/elfcore.h describes it."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tracer.arch.cpu import ADDRESS_BITS, VECTOR_REGISTER_SETS, Registers
from tracer.capture.model.processes import ProcessInfo
from tracer.kernel.uapi import NoteHeader, ProcessNote, ThreadNote
from tracer.process.image.image import ThreadState
from tracer.process.proc.process import DELETED
from tracer.structures import word_pairs

_STATUS, _PROCESS, _AUXILIARY_VECTOR, _FILES = 1, 3, 6, 0x46494C45
_MOST_NOTES, _MOST_THREADS = 1_000_000, 100_000


@dataclass
class Notes:
    """All is empty that the core lacks."""

    process: ProcessInfo = field(default_factory=lambda: ProcessInfo(0, "an unknown process"))
    threads: list[ThreadState] = field(default_factory=list)
    auxiliary_vector: dict[int, int] = field(default_factory=dict)
    # By the start of each mapping of a file: its end, its offset in the file, and the path.
    files: dict[int, tuple[int, int, str]] = field(default_factory=dict)


def read_notes(data: bytes) -> Notes:
    notes, registers, tid = Notes(), None, 0
    for kind, content in itertools.islice(_notes(data), _MOST_NOTES):
        # Raised for a note that is too short.
        with contextlib.suppress(ValueError):
            if kind == _STATUS and len(notes.threads) < _MOST_THREADS:
                registers = Registers.from_buffer_copy(content, ctypes.sizeof(ThreadNote))
                tid = ThreadNote.from_buffer_copy(content).pr_pid
                notes.threads.append(ThreadState.of(tid, registers))
            elif kind in VECTOR_REGISTER_SETS and registers and not registers.is_in_call:
                notes.threads[-1] = ThreadState.of(tid, registers, content)
            elif kind == _PROCESS:
                info = ProcessNote.from_buffer_copy(content)
                notes.process = ProcessInfo(max(0, info.pr_pid), os.fsdecode(info.pr_fname))
            elif kind == _AUXILIARY_VECTOR:
                notes.auxiliary_vector = word_pairs(content)
            elif kind == _FILES:
                notes.files = _files(content)
    return notes


def _notes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at, size = 0, ctypes.sizeof(NoteHeader)
    while at + size <= len(data):
        header = NoteHeader.from_buffer_copy(data, at)
        start = at + size + header.n_namesz + -header.n_namesz % 4
        if data.startswith((b"CORE\0", b"LINUX\0"), at + size):
            yield header.n_type, data[start : start + header.n_descsz]
        elif not header.n_namesz:
            return
        at = start + header.n_descsz + -header.n_descsz % 4


def _files(content: bytes) -> dict[int, tuple[int, int, str]]:
    count, unit = np.frombuffer(content, np.uint64, 2).tolist()
    rows = np.frombuffer(content, np.uint64, 3 * min(count, len(content)), 16).reshape(-1, 3)
    paths = os.fsdecode(content[16 + rows.nbytes :]).split("\0")
    return {
        start: (end, offset * unit, path.removesuffix(DELETED))
        for (start, end, offset), path in zip(rows.tolist(), paths, strict=False)
        if start < end <= 2**ADDRESS_BITS
    }

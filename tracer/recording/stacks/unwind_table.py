"""A module's unwind table: sorted rows from a file offset to a rule, ready for the kernel."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tracer.abi import BPF_SOURCES, const
from tracer.arch.code import (
    BLANK_STATE,
    NO_RULE,
    OUTERMOST,
    SIGNAL,
    UNCOVERED_SYSCALL,
    UNSUPPORTED,
    UNWIND_COLUMNS,
    go_rule,
    rule_for,
)
from tracer.binary import cfi, eh_frame, go_code, go_table
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.cache import cached

_MAX_EH_FRAME_BYTES = 128 * 2**20
# The loader's entry code has no rows. It ends at the next function, and is never longer than this.
_MAX_ENTRY_BYTES = 128


@dataclass(frozen=True)
class UnwindTable:
    """The rows of one module's unwind table."""

    rows: int
    # The rows, then the rules: see struct row.
    words: NDArray[np.uint64]

    def rule_at(self, offset: int) -> int:
        row = self.words[self._starts.searchsorted(np.uint64(offset), "right") - 1]
        return int(self.words[self.rows + (int(row) >> 32)])

    @functools.cached_property
    def _starts(self) -> NDArray[np.uint64]:
        return self.words[: self.rows] & np.uint64(0xFFFFFFFF)


def load_table(elf: ElfFile) -> UnwindTable:
    """Returns a file's unwind table, from the cache if it is there.

    Anyone can give a file another's build id, so the key also covers what is parsed.
    """
    data, address = eh_frame.find_eh_frame(elf)
    code = [segment for segment in elf.segments if segment.is_code]
    digest = hashlib.sha256(data)
    if go := go_code.find_go_code(elf):
        digest.update(go.content)
    key = (
        f"{elf.build_id}{digest.hexdigest()}{address, go and go.text, code, elf.entry}{_version()}"
    )
    packed = cached("unwind", key, lambda: _build(elf, data[:_MAX_EH_FRAME_BYTES], address, go))
    words = np.frombuffer(packed, np.uint64)
    return UnwindTable(int(words[0]), words[1:])


@functools.cache
def _version() -> str:
    parsers = (
        str(each.__file__)
        for each in (cfi, eh_frame, go_code, go_table, sys.modules[rule_for.__module__])
    )
    sources = (*parsers, __file__, str(BPF_SOURCES / "shared.h"))
    return hashlib.sha256(b"".join(Path(each).read_bytes() for each in sources)).hexdigest()


def _build(elf: ElfFile, data: bytes, address: int, go: go_code.GoCode | None) -> bytes:
    addresses, words = _rows_by_address(elf, data, address, go)
    offsets, kept = [np.zeros(1, np.int64)], [np.array([NO_RULE], np.uint64)]
    code = (each for each in elf.segments if each.is_code and each.address < 2**62)
    covered = 0
    for load in sorted(code, key=lambda each: each.offset):
        if covered <= load.offset and load.offset + load.size < 2**32:
            inside = (addresses >= load.address) & (addresses < load.address + load.size)
            covered = load.offset + load.size
            offsets += [addresses[inside] - load.address + load.offset, np.array([covered])]
            kept += [words[inside], kept[0]]
    starts, applied = np.concatenate(offsets), np.concatenate(kept)

    # Of rows at one offset the last holds, and a row that repeats the one before adds nothing.
    last = np.append(starts[1:] != starts[:-1], True)
    starts, applied = starts[last], applied[last]
    changed = np.append(True, applied[1:] != applied[:-1])
    distinct, indexes = np.unique(applied[changed], return_inverse=True)
    rows = starts[changed].astype(np.uint64) | indexes.astype(np.uint64) << np.uint64(32)
    return b"".join(each.tobytes() for each in (np.uint64(len(rows)), rows, distinct))


def _rows_by_address(
    elf: ElfFile, data: bytes, address: int, go: go_code.GoCode | None
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    starts: list[int] = []
    words: list[int] = []
    for at, rule in islice(_go_rows(go) if go else (), const.MAX_TABLE_WORDS):
        starts.append(at)
        words.append(rule)
    # Many functions have the very same instructions.
    decoded: dict[tuple[eh_frame.Cie, bytes], tuple[list[int], list[int]]] = {}
    covered = 0
    entry: int | None = elf.entry or None
    for start, size, cie, code in sorted(eh_frame.functions(data, address), key=lambda f: f[0]):
        if start < covered or not 0 < size < 2**32 or start >= 2**62:
            continue
        if entry is not None and entry < start:
            if entry >= covered and start - entry <= _MAX_ENTRY_BYTES:
                starts.append(entry)
                words.append(OUTERMOST)
            entry = None
        if (cie, code) not in decoded:
            decoded[cie, code] = _decode(cie, code)
        positions, applied = decoded[cie, code]
        if positions[-1] >= size:
            positions = [position for position in positions if position < size]
        covered = start + size
        starts += [start + position for position in positions]
        words += applied[: len(positions)]
        starts.append(covered + (_uncovered_syscall(elf, covered) if size < 64 else 0))
        words.append(NO_RULE)
        if len(starts) > 2 * const.MAX_TABLE_WORDS:
            break
    addresses = np.array(starts, np.int64)
    order = np.argsort(addresses, kind="stable")
    return addresses[order], np.array(words, np.uint64)[order]


def _decode(cie: eh_frame.Cie, code: bytes) -> tuple[list[int], list[int]]:
    if cie.is_signal_frame:
        return [0], [SIGNAL]
    positions, applied = [], []
    try:
        for position, state in cfi.run(cie, code, UNWIND_COLUMNS, _initial_state(cie)):
            positions.append(position)
            applied.append(rule_for(state))
    except eh_frame.DAMAGE:
        return [0], [UNSUPPORTED]
    return positions, applied


@functools.lru_cache(maxsize=64)
def _initial_state(cie: eh_frame.Cie) -> cfi.State:
    return list(cfi.run(cie, cie.instructions, UNWIND_COLUMNS, BLANK_STATE))[-1][1]


def _uncovered_syscall(elf: ElfFile, address: int) -> int:
    with contextlib.suppress(MalformedElf):
        if found := UNCOVERED_SYSCALL.match(elf.read_at(address, 16)):
            return found.end()
    return 0


def _go_rows(go: go_code.GoCode) -> Iterator[tuple[int, int]]:
    """Yields each address at which the rule changes, and the new rule."""
    with contextlib.suppress(*eh_frame.DAMAGE):
        for function in go.framings():
            start = at = go.text + function.code.start
            if not 0 <= start < 2**62:
                return
            for end, depth in function.depths:
                yield at, go_rule(function, depth)
                at = start + min(end, len(function.code))
            yield at, NO_RULE

"""Reads the buckets of the runtime's heap profile (runtime/mprof.go) while the program runs."""

import os
import struct
from collections import defaultdict
from dataclasses import dataclass

from tracer.capture.model.caveats import CaveatKind
from tracer.process.proc.process import Process
from tracer.runtimes.go.runtime import GoRuntime, UnreadableGo
from tracer.sampling import scaled

# A bucket: two links, its type, hash, block size and depth; its stack; then four cycles of counts.
_HEADER = struct.Struct("<6Q")
# A cycle counts allocations and frees, and before Go 1.27 their bytes too.
_CYCLES, _CYCLE_BYTES = 4, {16, 32}
_FLUSH = "runtime.mProf_FlushLocked"
_MEMORY_PROFILE = 1
_MAX_DEPTH, _MAX_BUCKETS = 1100, 2_000_000
_MAX_RATE = 2**40
_REREADS = 5
_WORD = 2**64 - 1


@dataclass(frozen=True, slots=True)
class InUse:
    """The estimated bytes and objects that one stack holds, and the error of that estimate."""

    bytes: int
    count: int
    error: int


@dataclass(frozen=True, slots=True)
class _Bucket:
    record: int
    size: int
    stack: tuple[int, ...]


class GoProfile:
    """The reader of one process's heap profile."""

    def __init__(self, process: Process, runtime: GoRuntime) -> None:
        self._process = process
        self._list_candidates = runtime.variables_used_by(_FLUSH)
        # Both draw the distance to the next sample, by a function that may be inlined into them.
        draw = "runtime.nextSample"
        in_new_cache = runtime.variables_used_by(draw, "runtime.allocmcache")
        rates = [
            at
            for at in runtime.variables_used_by(draw, "runtime.profilealloc")
            if at in in_new_cache
        ]
        cycle_bytes = runtime.sizes_indexed_by(_FLUSH) & _CYCLE_BYTES
        if not len(rates) == len(self._list_candidates) == len(cycle_bytes) == 1:
            raise UnreadableGo(CaveatKind.GO_UNKNOWN_RUNTIME)
        self._cycle_words = cycle_bytes.pop() // 8
        self._rate_address = rates[0]
        # New buckets go to the front of the list, and none is ever removed.
        self._buckets: dict[int, _Bucket] = {}

    def rate(self) -> int:
        rate = self._process.read_word(self._rate_address)
        if not rate:
            raise UnreadableGo(CaveatKind.GO_PROFILING_OFF)
        if rate > _MAX_RATE:
            raise UnreadableGo(CaveatKind.GO_UNKNOWN_RUNTIME)
        return rate

    def read(self) -> dict[tuple[int, ...], InUse]:
        """Returns what each stack held at the last garbage collection.

        Before the first, that is all that it allocated.
        """
        rate, head = self.rate(), self._process.read_word(self._list_candidates[0])
        with (self._process.live_folder() / "mem").open("rb", buffering=0) as memory:
            self._add_new_buckets(memory.fileno(), head)
            records = [
                (each, _read_record(memory.fileno(), each, self._cycle_words))
                for each in self._buckets.values()
            ]
        has_collected = any(counts[0] or counts[1] for _, counts in records)
        totals: dict[tuple[int, ...], list[int]] = defaultdict(lambda: [0, 0, 0])
        for bucket, counts in records:
            held = counts[0] - counts[1] if has_collected else sum(counts[::2]) - sum(counts[1::2])
            if held > 0:
                size, count, variance = scaled(held * bucket.size, held, rate)
                total = totals[bucket.stack]
                total[:] = total[0] + size, total[1] + count, total[2] + round(variance)
        return {
            stack: InUse(size, count, round(variance**0.5))
            for stack, (size, count, variance) in totals.items()
        }

    def _add_new_buckets(self, memory: int, address: int) -> None:
        new: dict[int, _Bucket] = {}
        while address and address not in self._buckets:
            try:
                _, following, kind, checksum, size, depth = _HEADER.unpack(
                    os.pread(memory, _HEADER.size, address)
                )
                content = os.pread(memory, 8 * min(depth, _MAX_DEPTH), address + _HEADER.size)
            except OSError, OverflowError, struct.error:
                raise self._invalid() from None
            stack = tuple(memoryview(content[: len(content) & ~7]).cast("Q"))
            if (
                kind != _MEMORY_PROFILE
                or _hash(stack, size) != checksum
                or address in new
                or len(new) > _MAX_BUCKETS
            ):
                raise self._invalid()
            new[address] = _Bucket(address + _HEADER.size + len(content), size, stack)
            address = following
        self._buckets |= new

    def _invalid(self) -> Exception:
        if self._process.has_exited:
            return ProcessLookupError(self._process.pid)
        return UnreadableGo(CaveatKind.GO_UNKNOWN_PROFILE)


def _read_record(memory: int, bucket: _Bucket, cycle_words: int) -> tuple[int, ...]:
    """Each cycle's allocations and frees. The runtime may be adding to them just now."""
    size, previous = 8 * _CYCLES * cycle_words, None
    for _ in range(_REREADS):
        if len(content := os.pread(memory, size, bucket.record)) < size:
            raise ProcessLookupError
        words = memoryview(content).cast("Q").tolist()
        # Without the bytes to check the counts by, two readings must agree.
        expected = [count * bucket.size for count in words[:2]]
        if words[2:4] == expected if cycle_words > 2 else words[:2] == previous:
            return tuple(n for at in range(0, len(words), cycle_words) for n in words[at : at + 2])
        previous = words[:2]
    raise UnreadableGo(CaveatKind.GO_UNKNOWN_PROFILE)


def _hash(stack: tuple[int, ...], size: int) -> int:
    """As stkbucket computes it. A bucket that has it right is no accident."""
    value = 0
    for word in (*stack, size):
        value = (value + word) * 1025 & _WORD
        value ^= value >> 6
    value = value * 9 & _WORD
    return value ^ value >> 11

"""The kernel's tables of blocks, origins and usage, read as whole arrays."""

import contextlib
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np

from tracer.abi import const, struct
from tracer.analysis.reading import Blocks, PeakReading
from tracer.arrays import Records
from tracer.errors import MemtraceError
from tracer.kernel.maps import Map
from tracer.process.image.memory import Checkpoint, no_checkpoint
from tracer.recording.channel import KernelChannel

HEAP_FILES = ("blocks/heap.c", "blocks/chains.c", "memory/peek.c")
Usage = dict[str, int]
NO_USAGE: Usage = {name: 0 for name, _ in struct.heap_usage._fields_}

_SECOND_TABLE_BLOCKS = 2**24
_COLUMNS = ("size", "time", "origin")
_GROW_AT_SHARE = 0.7
_MAX_SINGLE_LOOKUPS = 200_000
_CHECKPOINT_SECONDS = 0.05


@dataclass(frozen=True)
class Totals:
    """The kernel's origins and one address space's struct heap_level, at one time."""

    origins: tuple[Records, Records]
    level: Any
    time: int

    def peak(self, mm_id: int, started: int) -> PeakReading:
        """Returns a heap's peak.

        `started` is the start of the trace, in nanoseconds on the kernel's clock.
        """
        (keys, origins), level = self.origins, self.level
        sizes = np.where(origins["peak"] == level.peak, origins["bytes_at_peak"], origins["bytes"])
        sizes[origins["mm_id"] != mm_id] = 0
        return PeakReading(level.peak, max(0, level.peak_time - started) / 1e9, keys, sizes)


class HeapTables:
    """The BPF maps in which blocks are recorded."""

    def __init__(self, kernel: KernelChannel) -> None:
        self._kernel = kernel
        self._maps = kernel.maps
        self._block_maps = [kernel.maps["blocks"]]
        self._has_grown = False
        self._forgotten: list[int] = []

    def blocks(self, mm_id: int, checkpoint: Checkpoint = no_checkpoint) -> Blocks:
        """Each batch is sorted while the kernel copies the next. A stable sort then merges them."""

        def sorted_columns(batch: tuple[Records, Records]) -> list[Records]:
            keys, values = batch
            rows = np.flatnonzero((keys["mm_id"] == mm_id) & (values["time"] != const.VACANT))
            rows = rows[np.argsort(keys["address"][rows])]
            return [keys["address"][rows], *(values[name][rows] for name in _COLUMNS)]

        def runs_of(table: Map) -> list[list[Records]]:
            batches = table.batches(struct.block_key, struct.block)
            return list(pool.map(sorted_columns, takewhile(goes_on, batches)))

        def goes_on(_: object) -> bool:
            return not is_over.is_set()

        is_over = threading.Event()
        with ThreadPoolExecutor(4) as pool:
            copies = [pool.submit(runs_of, table) for table in self._block_maps]
            try:
                while wait(copies, _CHECKPOINT_SECONDS).not_done:
                    checkpoint()
            finally:
                is_over.set()
            runs = chain.from_iterable(each.result() for each in copies)
            columns = list(pool.map(np.concatenate, zip(*runs, strict=True)))
            order = np.argsort(columns[0], kind="stable")
            return Blocks(*pool.map(lambda column: column.take(order), columns))

    def still_held(self, mm_id: int, blocks: Blocks) -> Records:
        """A block with the same address and another time is another block."""
        if len(blocks) > _MAX_SINGLE_LOOKUPS:
            now = self.blocks(mm_id)
            if not len(now):
                return np.zeros(len(blocks), bool)
            index = np.minimum(now.address.searchsorted(blocks.address), len(now) - 1)
            held: Records = (now.address[index] == blocks.address) & (
                now.time[index] == blocks.time
            )
            return held
        times = [
            self._time_of(struct.block_key(address, mm_id)) for address in blocks.address.tolist()
        ]
        return np.asarray(np.array(times, np.uint64) == blocks.time)

    def origins(self) -> tuple[Records, Records]:
        """Returns the origins' keys and values, in the order of the keys."""
        keys, values = self._maps["origins"].read_all(ctypes.c_uint64, struct.origin)
        order = np.argsort(keys)
        return keys[order], values[order]

    def level(self, mm_id: int) -> Any:
        return (
            self._maps["levels"].get(ctypes.c_uint64(mm_id), struct.heap_level)
            or struct.heap_level()
        )

    def totals(self, mm_id: int) -> Totals:
        return Totals(self.origins(), self.level(mm_id), time.monotonic_ns())

    def usage(self) -> dict[int, Usage]:
        """Returns the counters of each mm_id, summed over the CPUs."""
        mm_ids, values = self._maps["usage"].read_all(ctypes.c_uint64, struct.heap_usage)
        sums = {name: values[name].sum(axis=1).tolist() for name in NO_USAGE}
        return {
            mm_id: {name: column[row] for name, column in sums.items()}
            for row, mm_id in enumerate(mm_ids.tolist())
        }

    def calls_that_returned_elsewhere(self) -> int:
        """Counts the calls that the thread which made them still takes to be running."""
        tids, calls = self._maps["calls"].read_all(ctypes.c_uint32, struct.pending_call)
        frames = zip(calls["caller"]["sp"].tolist(), calls["mm_id"].tolist(), strict=True)
        others = (
            (tid, self._maps["stray_returns"].get(struct.block_key(*frame), ctypes.c_uint32))
            for tid, frame in zip(tids.tolist(), frames, strict=True)
            if frame[0]
        )
        return sum(other is not None and other.value != tid for tid, other in others)

    def make_room(self, usage: dict[int, Usage]) -> None:
        """Adds a second table of blocks when the first is filling up."""
        if (
            not self._has_grown
            and self._entries(usage) > _GROW_AT_SHARE * self._block_maps[0].capacity
        ):
            self._has_grown = True
            # If there is no memory for it, what does not fit is counted as dropped.
            with contextlib.suppress(MemtraceError):
                second = self._kernel.programs.create_map("blocks", _SECOND_TABLE_BLOCKS)
                self._maps["more_blocks"].set(ctypes.c_uint32(0), ctypes.c_uint32(second.fd))
                self._block_maps.append(second)

    def forget_address_space(self, mm_id: int) -> None:
        """Marks an address space as gone, after an exec or an exit.

        `sweep` then deletes its blocks.
        """
        self._forgotten.append(mm_id)

    def sweep(self) -> None:
        """Deletes the entries of address spaces that are gone.

        It reads whole tables, so it is not done for each child, nor while one is held.
        """
        mm_ids, self._forgotten = set(self._forgotten), []
        if not mm_ids:
            return
        gone = np.array(list(mm_ids), np.uint64)
        if self._entries({key: each for key, each in self.usage().items() if key in mm_ids}):
            for table in self._block_maps:
                keys, _ = table.read_all(struct.block_key, struct.block)
                table.delete_all(keys[np.isin(keys["mm_id"], gone)])
        origins, values = self.origins()
        self._maps["origins"].delete_all(origins[np.isin(values["mm_id"], gone)])
        for mm_id in mm_ids:
            for name in ("usage", "levels"):
                self._maps[name].delete(ctypes.c_uint64(mm_id))

    def _entries(self, usage: dict[int, Usage]) -> int:
        """Returns how many entries these address spaces have, in use or vacant."""
        mm_ids, levels = self._maps["levels"].read_all(ctypes.c_uint64, struct.heap_level)
        vacancies = levels["vacancies"][np.isin(mm_ids, np.array(list(usage), np.uint64))]
        return int(vacancies.sum()) + sum(each["blocks"] for each in usage.values())

    def _time_of(self, key: Any) -> int:
        found = filter(None, (table.get(key, struct.block) for table in self._block_maps))
        return next((int(block.time) for block in found), 0)

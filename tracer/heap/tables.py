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
from tracer.errors import MemtraceError
from tracer.kernel.maps import Map, Records
from tracer.kernel.tracing import Kernel
from tracer.target.memory import Checkpoint, no_checkpoint

HEAP_FILES = ("blocks.c", "heap.c", "chains.c", "peek.c")
Usage = dict[str, int]
NO_USAGE: Usage = {name: 0 for name, _ in struct.heap_usage._fields_}

_SECOND_TABLE_BLOCKS = 2**24
_COLUMNS = ("size", "time", "origin")
_GROW_AT_SHARE = 0.7
_MAX_SINGLE_LOOKUPS = 200_000
_CHECKPOINT_SECONDS = 0.05


@dataclass(frozen=True)
class Blocks:
    """Outstanding blocks in the order of their addresses, one column a property."""

    address: Records
    size: Records
    time: Records
    origin: Records

    def __len__(self) -> int:
        return len(self.address)

    def where(self, chosen: Records) -> "Blocks":
        if chosen.all():
            return self
        return Blocks(*(column[chosen] for column in vars(self).values()))


NO_BLOCKS = Blocks(*[np.zeros(0, np.uint64)] * 4)


@dataclass(frozen=True)
class Totals:
    """The kernel's origins and one image's struct heap_level, at one time."""

    origins: tuple[Records, Records]
    level: Any
    time: int


class HeapTables:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._maps = kernel.maps
        self._block_maps = [kernel.maps["blocks"]]
        self._has_grown = False
        self._forgotten: list[int] = []

    def blocks(self, image: int, checkpoint: Checkpoint = no_checkpoint) -> Blocks:
        """Each batch is sorted while the kernel copies the next. A stable sort then merges them."""

        def sorted_columns(batch: tuple[Records, Records]) -> list[Records]:
            keys, values = batch
            rows = np.flatnonzero((keys["image"] == image) & (values["time"] != const.VACANT))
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

    def still_held(self, image: int, blocks: Blocks) -> Records:
        """A block with the same address and another time is another block."""
        if len(blocks) > _MAX_SINGLE_LOOKUPS:
            now = self.blocks(image)
            if not len(now):
                return np.zeros(len(blocks), bool)
            index = np.minimum(now.address.searchsorted(blocks.address), len(now) - 1)
            held: Records = (now.address[index] == blocks.address) & (
                now.time[index] == blocks.time
            )
            return held
        times = [
            self._time_of(struct.block_key(address, image)) for address in blocks.address.tolist()
        ]
        return np.asarray(np.array(times, np.uint64) == blocks.time)

    def origins(self) -> tuple[Records, Records]:
        """In the order of their keys."""
        keys, values = self._maps["origins"].read_all(ctypes.c_uint64, struct.origin)
        order = np.argsort(keys)
        return keys[order], values[order]

    def level(self, image: int) -> Any:
        return (
            self._maps["levels"].get(ctypes.c_uint64(image), struct.heap_level)
            or struct.heap_level()
        )

    def totals(self, image: int) -> Totals:
        return Totals(self.origins(), self.level(image), time.monotonic_ns())

    def usage(self) -> dict[int, Usage]:
        """By image, summed over the CPUs."""
        images, values = self._maps["usage"].read_all(ctypes.c_uint64, struct.heap_usage)
        sums = {name: values[name].sum(axis=1).tolist() for name in NO_USAGE}
        return {
            image: {name: column[row] for name, column in sums.items()}
            for row, image in enumerate(images.tolist())
        }

    def calls_that_returned_elsewhere(self) -> int:
        """Those that the thread which made them still takes to be running."""
        tids, calls = self._maps["calls"].read_all(ctypes.c_uint32, struct.pending_call)
        frames = zip(calls["caller"]["sp"].tolist(), calls["image"].tolist(), strict=True)
        others = (
            (tid, self._maps["stray_returns"].get(struct.block_key(*frame), ctypes.c_uint32))
            for tid, frame in zip(tids.tolist(), frames, strict=True)
            if frame[0]
        )
        return sum(other is not None and other.value != tid for tid, other in others)

    def make_room(self) -> None:
        if not self._has_grown and self._entries() > _GROW_AT_SHARE * self._block_maps[0].capacity:
            self._has_grown = True
            # If there is no memory for it, what does not fit is counted as dropped.
            with contextlib.suppress(MemtraceError):
                second = self._kernel.programs.create_map("blocks", _SECOND_TABLE_BLOCKS)
                self._maps["more_blocks"].set(ctypes.c_uint32(0), ctypes.c_uint32(second.fd))
                self._block_maps.append(second)

    def forget_image(self, image: int) -> None:
        """After an exec or an exit, which frees everything at once. `sweep` does the work."""
        self._forgotten.append(image)

    def sweep(self) -> None:
        """It reads whole tables, so it is not done for each child, nor while one is held."""
        images, self._forgotten = self._forgotten, []
        if not images:
            return
        gone = np.array(images, np.uint64)
        if self._entries(gone):
            for table in self._block_maps:
                keys, _ = table.read_all(struct.block_key, struct.block)
                table.delete_all(keys[np.isin(keys["image"], gone)])
        origins, values = self.origins()
        self._maps["origins"].delete_all(origins[np.isin(values["image"], gone)])
        for image in images:
            for name in ("usage", "levels"):
                self._maps[name].delete(ctypes.c_uint64(image))

    def _entries(self, images: Records | None = None) -> int:
        """How many the tables of blocks have, in use or vacant: for some images, or in all."""
        total = 0
        for name, kind, column in (
            ("usage", struct.heap_usage, "blocks"),
            ("levels", struct.heap_level, "vacancies"),
        ):
            keys, values = self._maps[name].read_all(ctypes.c_uint64, kind)
            total += int(values[column][np.isin(keys, keys if images is None else images)].sum())
        return total

    def _time_of(self, key: Any) -> int:
        found = filter(None, (table.get(key, struct.block) for table in self._block_maps))
        return next((int(block.time) for block in found), 0)

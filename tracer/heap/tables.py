"""The kernel's tables of blocks, origins and usage, read as whole arrays."""

import ctypes
from dataclasses import dataclass

import numpy as np

from tracer.abi import struct
from tracer.kernel.maps import Records
from tracer.kernel.tracing import Kernel

Usage = dict[str, int]
NO_USAGE: Usage = {name: 0 for name, _ in struct.heap_usage._fields_}


@dataclass(frozen=True)
class Blocks:
    """Outstanding blocks, one column a property."""

    address: Records
    image: Records
    size: Records
    time: Records
    origin: Records

    def __len__(self) -> int:
        return len(self.address)

    def where(self, chosen: Records) -> "Blocks":
        if chosen.all():
            return self
        return Blocks(*(column[chosen] for column in vars(self).values()))


class HeapTables:
    def __init__(self, kernel: Kernel) -> None:
        self._maps = kernel.maps

    def blocks(self) -> Blocks:
        keys, values = self._maps["blocks"].read_all(struct.block_key, struct.block)
        return Blocks(
            keys["address"], keys["image"], *(values[each] for each in ("size", "time", "origin"))
        )

    def origins(self) -> tuple[Records, Records]:
        return self._maps["origins"].read_all(ctypes.c_uint64, struct.origin)

    def usage(self) -> dict[int, Usage]:
        """By image, summed over the CPUs."""
        images, values = self._maps["usage"].read_all(ctypes.c_uint64, struct.heap_usage)
        sums = {name: values[name].sum(axis=1).tolist() for name in NO_USAGE}
        return {
            image: {name: column[row] for name, column in sums.items()}
            for row, image in enumerate(images.tolist())
        }

    def forget_image(self, image: int) -> None:
        """Makes room after an exec, which frees everything at once."""
        keys, _ = self._maps["blocks"].read_all(struct.block_key, struct.block)
        self._maps["blocks"].delete_all(keys[keys["image"] == image])
        origins, values = self.origins()
        self._maps["origins"].delete_all(origins[values["image"] == image])
        self._maps["usage"].delete(ctypes.c_uint64(image))


def sum_by(groups: Records, values: Records, count: int) -> Records:
    """Like np.bincount with weights, but exact for integers."""
    totals = np.zeros(count, np.int64)
    np.add.at(totals, groups, values.astype(np.int64))
    return totals

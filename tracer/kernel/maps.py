"""A BPF map: single elements as ctypes values, the whole as numpy arrays."""

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tracer.arrays import Records
from tracer.kernel.bpf import Command, bpf
from tracer.kernel.uapi import MapBatch, MapCreate, MapElement

PROGRAM_ARRAY = 3
_PER_CPU_TYPES = (5, 6)
_RING_BUFFER = 27
_BATCH_BYTES = 4 * 2**20


def _possible_cpus() -> int:
    spans = Path("/sys/devices/system/cpu/possible").read_text().strip().split(",")
    return sum(int(span.split("-")[-1]) - int(span.split("-")[0]) + 1 for span in spans)


class Map:
    """One BPF map, by its descriptor."""

    def __init__(self, name: str, spec: dict[str, int], inner_fd: int = 0) -> None:
        self.capacity = spec["capacity"]
        self._copies = _possible_cpus() if spec["type"] in _PER_CPU_TYPES else 0
        sizes = (0, 0) if spec["type"] == _RING_BUFFER else (spec["key_size"], spec["value_size"])
        request = MapCreate(
            spec["type"],
            *sizes,
            self.capacity,
            spec["flags"],
            inner_fd,
            map_name=name.encode()[:15],
        )
        self.fd = bpf(Command.MAP_CREATE, request)

    def close(self) -> None:
        os.close(self.fd)

    def get(self, key: Any, kind: Any) -> Any:
        """Returns None if the key is absent."""
        value = kind()
        try:
            self._element(Command.MAP_LOOKUP_ELEM, key, ctypes.addressof(value))
        except FileNotFoundError:
            return None
        return value

    def set(self, key: Any, value: Any) -> None:
        self._element(Command.MAP_UPDATE_ELEM, key, ctypes.addressof(value))

    def delete(self, key: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._element(Command.MAP_DELETE_ELEM, key, 0)

    def delete_all(self, keys: Records) -> None:
        keys = np.ascontiguousarray(keys)
        while len(keys):
            request = MapBatch(keys=keys.ctypes.data, count=len(keys), map_fd=self.fd)
            # The kernel stops at a key that is already gone, and says how far it came.
            with contextlib.suppress(FileNotFoundError):
                bpf(Command.MAP_DELETE_BATCH, request)
            keys = keys[request.count + 1 :]

    def memory(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(self.fd, size, offset=offset)

    def read_all(self, key_kind: Any, value_kind: Any) -> tuple[Records, Records]:
        """Returns every key and value. The values of a per-CPU map have one column a CPU."""
        keys, values = zip(*self.batches(key_kind, value_kind), strict=True)
        return np.concatenate(keys), np.concatenate(values)

    def batches(self, key_kind: Any, value_kind: Any) -> Iterator[tuple[Records, Records]]:
        key_type, value_type = np.dtype(key_kind), np.dtype(value_kind)
        room = min(
            self.capacity, max(64, _BATCH_BYTES // value_type.itemsize // (self._copies or 1))
        )
        position = ctypes.c_uint64()
        start, finished = 0, False
        while not finished:
            keys = np.empty(room, key_type)
            values = np.empty((room, self._copies) if self._copies else room, value_type)
            places = (start, ctypes.addressof(position), keys.ctypes.data, values.ctypes.data)
            request = MapBatch(*places, count=room, map_fd=self.fd)
            try:
                bpf(Command.MAP_LOOKUP_BATCH, request)
            except OSError as error:
                if error.errno != errno.ENOENT:
                    raise
                finished = True
            count = request.count
            start = ctypes.addressof(position)
            yield keys[:count], values[:count]

    def _element(self, command: Command, key: Any, value_address: int) -> None:
        bpf(command, MapElement(self.fd, ctypes.addressof(key), value_address))

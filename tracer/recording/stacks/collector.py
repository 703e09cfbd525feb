"""Collects the stacks that the kernel publishes, and gives them out by id, with names."""

import contextlib
import ctypes
import mmap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tracer.abi import const, decode, struct
from tracer.capture.model.stacks import DROPPED_STACK, Cut, Stack
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process
from tracer.recording.channel import KernelChannel
from tracer.recording.stacks.modules import Modules
from tracer.recording.stacks.naming import FrameNames
from tracer.recording.stacks.replay import Replayer
from tracer.structures import unpacker

_CUTS = {
    const.END_COMPLETE: None,
    const.END_TOO_DEEP: Cut.TOO_DEEP,
    const.END_NO_RULE: Cut.NO_UNWIND_INFO,
    const.END_UNSUPPORTED: Cut.UNSUPPORTED_UNWIND_INFO,
    const.END_UNREADABLE: Cut.UNREADABLE,
    const.END_NOT_CODE: Cut.NOT_CODE,
    const.END_ANONYMOUS: Cut.GENERATED_CODE,
    const.END_STILL_LOADING: Cut.STILL_LOADING,
}
_MAX_COPY_BYTES = 2**20
_MAX_NAMED = 2**19
_FRAMES_AT = struct.stack_event.frames.offset
_stack_header = unpacker(struct.stack_event, "id", "end").unpack_from
_tid = unpacker(struct.event, "tid").unpack_from

# Packed frames, and how the walk ended. Equal stacks have equal values, whatever their ids.
RawStack = tuple[bytes, int]


@dataclass
class _DeferredWalk:
    """What a deferred walk has sent so far."""

    mappings: list[Any] = field(default_factory=list)
    pages: dict[int, bytes] = field(default_factory=dict)


class StackCollector:
    """All stacks that one investigation has seen."""

    def __init__(self, kernel: KernelChannel) -> None:
        self._kernel = kernel
        self.modules = Modules(kernel)
        self._names = FrameNames(self.modules)
        self._replayer = Replayer(kernel)
        self._raw: dict[int, RawStack] = {}
        self._named: dict[RawStack, Stack] = {}
        self._deferred: dict[int, _DeferredWalk] = defaultdict(_DeferredWalk)
        self._replayed_walks = 0
        kernel.on(const.EVENT_STACK, self._on_stack)
        kernel.on(const.EVENT_DEFERRAL_START, self._on_deferral_start)
        kernel.on(const.EVENT_MAPPING, self._on_mapping)
        kernel.on(const.EVENT_STACK_PAGE, self._on_page)
        kernel.on(const.EVENT_DEFERRED_STACK, self._on_deferred)

    def raw(self, stack_id: int) -> RawStack | None:
        return self._raw.get(stack_id)

    def take(self, stack_id: int) -> RawStack | None:
        """Returns a stack that the kernel sends anew each time, and forgets it."""
        return self._raw.pop(stack_id, None)

    def of_waiting_thread(self, process: Process, tid: int) -> RawStack:
        """Walks a thread that is asleep in the kernel, with no need to stop it."""
        cursor = self._kernel.describe(process.folder / f"task/{tid}").cursor
        sent = _DeferredWalk(self.modules.load_process(process))
        first = cursor.sp - cursor.sp % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            end = min(each.end for each in read_mappings(process) if each.end > first)
            for address in range(first, min(end, first + _MAX_COPY_BYTES), mmap.PAGESIZE):
                sent.pages[address] = process.read(address, mmap.PAGESIZE)
        return self._finish(process.pid, struct.stack_event(cursor=cursor), sent)

    def named(self, stacks: Sequence[RawStack | None]) -> list[Stack]:
        """Gives the stacks their names.

        Equal stacks are one object. Naming many at once is much faster than one by one.
        """
        if len(self._named) > _MAX_NAMED:
            self._named.clear()
        new = {raw for raw in stacks if raw and raw not in self._named}
        if new:
            packed = np.frombuffer(b"".join(frames for frames, _ in new), np.uint64)
            self._names.learn(np.unique(packed).tolist())
        expand = self._names.known.__getitem__
        for raw in new:
            frames = tuple(chain.from_iterable(map(expand, memoryview(raw[0]).cast("Q"))))
            self._named[raw] = Stack(frames, _CUTS[raw[1]])
        return [self._named[raw] if raw else DROPPED_STACK for raw in stacks]

    def _on_stack(self, record: bytes) -> None:
        stack_id, end = _stack_header(record)
        self._raw[stack_id] = record[_FRAMES_AT:], end

    def _on_deferral_start(self, record: bytes) -> None:
        self._deferred.pop(_tid(record)[0], None)

    def _on_mapping(self, record: bytes) -> None:
        mapping = struct.mapping_event.from_buffer_copy(record).mapping
        self._deferred[_tid(record)[0]].mappings.append(mapping)

    def _on_page(self, record: bytes) -> None:
        page = struct.stack_page_event.from_buffer_copy(record)
        self._deferred[page.event.tid].pages[page.address] = bytes(page.bytes)

    def _on_deferred(self, record: bytes) -> None:
        stack = decode(struct.stack_event, record)
        pid = stack.event.pid
        sent = self._deferred.pop(stack.event.tid, _DeferredWalk())
        if stack.next_mapping:
            sent.mappings += self._mappings_from(pid, stack.next_mapping)
        self._raw[stack.id] = self._finish(pid, stack, sent)
        self._replayed_walks += 1
        self._kernel.configure(replayed_walks=self._replayed_walks)

    def _mappings_from(self, pid: int, address: int) -> list[Any]:
        """Returns the mappings that the kernel had no time to send, if the process still runs."""
        try:
            return [each for each in self.modules.load_process(Process(pid)) if each.end > address]
        except OSError:
            return []

    def _finish(self, pid: int, stack: Any, sent: _DeferredWalk) -> RawStack:
        whole = self._replayer.finish(
            stack,
            sent.pages,
            sent.mappings,
            lambda mapping: self.modules.module_of(pid, mapping).number,
        )
        return ctypes.string_at(whole.frames, 8 * whole.depth), whole.end

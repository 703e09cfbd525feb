"""The last calls of a thread, which the kernel keeps."""

import ctypes
from collections.abc import Iterable

from tracer.abi import const, struct
from tracer.process.proc.process import Process
from tracer.recording.channel import KernelChannel
from tracer.recording.syscalls.record import CallEvent


class Histories:
    """Each method returns the calls oldest first."""

    def __init__(self, kernel: KernelChannel) -> None:
        self._kernel = kernel
        self._sent: dict[int, dict[int, CallEvent]] = {}
        kernel.on(const.EVENT_CALL, self._on_call)

    def take(self, tid: int) -> list[CallEvent]:
        """Returns the calls that the kernel sent just ahead of a crash or a sample."""
        return _in_order(self._sent.pop(tid, {}).values())

    def of_sleeping_thread(self, process: Process, tid: int) -> list[CallEvent]:
        """Its history holds still, and can be read from here."""
        global_tid = self._kernel.describe(process.folder / f"task/{tid}").global_tid
        keys = ((ctypes.c_uint32 * 2)(global_tid, slot) for slot in range(const.HISTORY))
        calls = filter(None, (self._kernel.maps["history"].get(key, struct.call) for key in keys))
        return _in_order(CallEvent(bytes(c)[: struct.call.data.offset + c.length]) for c in calls)

    def _on_call(self, record: bytes) -> None:
        call = CallEvent(record)
        self._sent.setdefault(call.tid, {})[call.sequence % const.HISTORY] = call


def _in_order(calls: Iterable[CallEvent]) -> list[CallEvent]:
    return sorted(calls, key=lambda call: call.sequence)

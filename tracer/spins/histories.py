"""The last calls of a thread, which the kernel keeps."""

import ctypes
from collections.abc import Iterable

from tracer.abi import const, struct
from tracer.calls.record import Occurrence
from tracer.kernel.tracing import Kernel
from tracer.target.process import Process


class Histories:
    """Each method returns the calls oldest first."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._sent: dict[int, dict[int, Occurrence]] = {}
        kernel.on(const.EVENT_CALL, self._on_call)

    def take(self, tid: int) -> list[Occurrence]:
        """Those that the kernel sent just ahead of a crash or a sample."""
        return _in_order(self._sent.pop(tid, {}).values())

    def of_sleeping_thread(self, process: Process, tid: int) -> list[Occurrence]:
        """Its history holds still, and can be read from here."""
        global_tid = self._kernel.describe(process.folder / f"task/{tid}").global_tid
        keys = ((ctypes.c_uint32 * 2)(global_tid, slot) for slot in range(const.HISTORY))
        calls = filter(None, (self._kernel.maps["history"].get(key, struct.call) for key in keys))
        return _in_order(Occurrence(bytes(c)[: struct.call.data.offset + c.length]) for c in calls)

    def _on_call(self, record: bytes) -> None:
        call = Occurrence(record)
        self._sent.setdefault(call.tid, {})[call.sequence % const.HISTORY] = call


def _in_order(calls: Iterable[Occurrence]) -> list[Occurrence]:
    return sorted(calls, key=lambda call: call.sequence)

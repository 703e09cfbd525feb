"""One recorded system call, as the kernel sent it."""

import errno
import functools

from tracer.abi import const, struct
from tracer.arch.cpu import CALL_NAMES
from tracer.structures import unpacker

_MAX_ERRNO = 4095
# A signal interrupted the call, and the kernel has yet to decide whether to restart it.
RESTART_CODES = {
    512: "ERESTARTSYS",
    513: "ERESTARTNOINTR",
    514: "ERESTARTNOHAND",
    516: "ERESTART_RESTARTBLOCK",
}
_ERROR_NAMES = {**errno.errorcode, 11: "EAGAIN", 35: "EDEADLK", 95: "EOPNOTSUPP", **RESTART_CODES}
_BODY_AT, _DATA_AT = struct.call.number.offset, struct.call.data.offset
_head = unpacker(
    struct.call, "event.pid", "event.tid", "start", "duration", "stack", "sequence", "step"
).unpack_from
_body = unpacker(struct.call, "number", "state", "is_32_bit", "arguments", "result", start=_BODY_AT)
_item = unpacker(struct.item, "slot", "kind", "length").unpack_from


def error_name(code: int) -> str:
    return _ERROR_NAMES.get(code) or f"errno {code}"


def call_name(number: int, is_32_bit: bool = False) -> str:
    if is_32_bit:
        return f"syscall32_{number}"
    return CALL_NAMES.get(number) or f"syscall_{number:#x}"


class CallEvent:
    """Who made a call, and when. `body` is the same for every call that reads the same."""

    __slots__ = ("body", "duration", "pid", "sequence", "stack", "start", "step", "tid")

    def __init__(self, record: bytes) -> None:
        self.pid: int
        self.tid: int
        self.start: int
        self.duration: int
        self.stack: int
        self.sequence: int
        self.step: int
        self.pid, self.tid, self.start, self.duration, self.stack, self.sequence, self.step = _head(
            record
        )
        self.body = record[_BODY_AT:]

    @property
    def call(self) -> RawCall:
        return RawCall(self.body)


class RawCall:
    """A call's number, arguments and result, and the items that were saved with them."""

    def __init__(self, body: bytes) -> None:
        fields = _body.unpack_from(body)
        self.number: int = fields[0]
        self.state: int = fields[1]
        self.name = call_name(self.number, fields[2])
        self.arguments: tuple[int, ...] = fields[3:9]
        self.result: int = fields[9]
        self._data = body[_DATA_AT - _BODY_AT :]

    @classmethod
    def in_progress(cls, number: int, arguments: tuple[int, ...]) -> RawCall:
        return cls(_body.pack(number, const.CALL_RUNNING, False, *arguments, 0))

    @property
    def error(self) -> int:
        return -self.result if -_MAX_ERRNO <= self.result < 0 else 0

    @functools.cached_property
    def items(self) -> list[tuple[int, int, bytes]]:
        """Each one's slot, kind and bytes."""
        items, at = [], 0
        while at + 4 <= len(self._data):
            slot, kind, length = _item(self._data, at)
            items.append((slot, kind, self._data[at + 4 : at + 4 + length]))
            at += 4 + length
        return items

    def item(self, slot: int, kind: int) -> bytes | None:
        return next((data for at, each, data in self.items if at == slot and each == kind), None)

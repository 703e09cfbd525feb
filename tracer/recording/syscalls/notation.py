"""A recorded call as one line, in strace's notation."""

import functools
from ctypes import c_uint64

from tracer.abi import const
from tracer.recording.syscalls import constants, structures
from tracer.recording.syscalls.arguments import Argument, show_descriptor
from tracer.recording.syscalls.record import RESTART_CODES, RawCall, error_name
from tracer.recording.syscalls.table import prototype_of
from tracer.signals import signal_name


@functools.lru_cache(maxsize=4096)
def body_text(body: bytes) -> str:
    """A busy process repeats itself, so the text of a recent call is kept."""
    return call_text(RawCall(body))


def call_text(call: RawCall) -> str:
    if call.state == const.CALL_SIGNAL:
        info = structures.signal_info(bytes((c_uint64 * 6)(*call.arguments)))
        return f"--- {signal_name(call.number)} {info} ---"
    if call.state == const.CALL_EXIT:
        if call.number & 0x7F:
            return f"+++ killed by {signal_name(call.number & 0x7F)} +++"
        return f"+++ exited with {call.number >> 8} +++"
    prototype = prototype_of(call.name)
    shown = (_argument_text(each, call, slot) for slot, each in enumerate(prototype.arguments))
    arguments = ", ".join(text for text in shown if text is not None)
    return f"{call.name}({arguments}) = {_result_text(call, prototype.result)}"


def _argument_text(argument: Argument, call: RawCall, slot: int) -> str | None:
    try:
        return argument.show(call, slot)
    except ValueError, TypeError:
        # The call's data was full, or the program passed a length too short for the struct.
        return structures.address(call.arguments[slot])


def _result_text(call: RawCall, kind: str) -> str:
    result = call.result
    if call.state == const.CALL_RUNNING:
        return "?"
    if call.error:
        return f"{'?' if call.error in RESTART_CODES else -1} {error_name(call.error)}"
    if kind == "fd":
        return show_descriptor(call, const.SLOT_RESULT, result)
    if kind == "address":
        return hex(result)
    if kind == "mode":
        return structures.permissions(result)
    if kind == "poll":
        ready = call.item(0, const.ITEM_AFTER) or b""
        detail = structures.poll_results(ready[: len(ready) // 8 * 8]) if result else "Timeout"
        return f"{result} ({detail})"
    if kind == "fcntl":
        command = constants.FCNTL(call.arguments[1] % 2**32)
        if command == "F_GETFL":
            return f"{structures.hexadecimal(result)} (flags {constants.OPEN(result)})"
        if command == "F_GETFD" and result:
            return f"{result:#x} (flags {constants.DESCRIPTOR_FLAGS(result)})"
    return str(result)

"""The kinds of argument: what the kernel saves of each, and how it is shown."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from tracer.abi import const
from tracer.recording.syscalls import constants, structures
from tracer.recording.syscalls.descriptors import describe, escape
from tracer.recording.syscalls.record import RawCall
from tracer.recording.syscalls.structures import address, hexadecimal
from tracer.signals import signal_name
from tracer.units import counted

_AT_FDCWD = -100
_PAYLOAD_BYTES = 64
_MAX_POLLED = 16

# Returns None for an argument that this use of the call does not have.
Show = Callable[[RawCall, int], str | None]


@dataclass(frozen=True)
class Argument:
    """One kind of argument, such as a path or a set of flags."""

    show: Show
    fetch: int = const.FETCH_NOTHING
    size: int = 0
    # Bytes for each one of the count, and how many places after this argument the count is.
    unit: int = 0
    count_after: int | None = None
    # For what may be secret: what is fetched in its place, unless the user asks for it.
    discreet_fetch: int | None = None


def signed(value: int, bits: int = 32) -> int:
    value %= 1 << bits
    return value - (value >> bits - 1 << bits)


def show_descriptor(call: RawCall, slot: int, number: int) -> str:
    found = describe(call, slot)
    return f"{number}<{found.text}>" if found else str(number)


def _value(show: Callable[[int], object]) -> Argument:
    return Argument(lambda call, slot: str(show(call.arguments[slot])))


def _named(names: constants.Names) -> Argument:
    return _value(lambda value: names(value % 2**32))


def _memory(show: Callable[[bytes], str], fetch: int, size: int, **count: int) -> Argument:
    kind = const.ITEM_BEFORE if fetch <= const.FETCH_IN_OUT else const.ITEM_AFTER

    def show_saved(call: RawCall, slot: int) -> str:
        data = call.item(slot, kind)
        return address(call.arguments[slot]) if data is None else show(data)

    return Argument(show_saved, fetch, size, count.get("unit", 0), count.get("after"))


def _in(show: Callable[[bytes], str], size: int, **count: int) -> Argument:
    return _memory(show, const.FETCH_IN, size, **count)


def _out(show: Callable[[bytes], str], size: int) -> Argument:
    return _memory(show, const.FETCH_OUT, size)


def _descriptor(call: RawCall, slot: int) -> str:
    return show_descriptor(call, slot, signed(call.arguments[slot]))


def _directory(call: RawCall, slot: int) -> str:
    return "AT_FDCWD" if signed(call.arguments[slot]) == _AT_FDCWD else _descriptor(call, slot)


def _pair(call: RawCall, slot: int) -> str:
    data = call.item(slot, const.ITEM_AFTER)
    if data is None:
        return address(call.arguments[slot])
    numbers = enumerate(memoryview(data).cast("i"), const.SLOT_PAIR)
    return f"[{', '.join(show_descriptor(call, *each) for each in numbers)}]"


def _strings(call: RawCall, slot: int) -> str:
    if (item := call.item(slot, const.ITEM_COUNT)) is not None:
        count = int.from_bytes(item, "little")
        more = " or more" * (count == const.MAX_COUNTED_STRINGS)
        return f"[/* {counted(count, 'argument')}{more} */]"
    saved = [(kind, data) for at, kind, data in call.items if at == slot]
    words = [structures.string(data) for kind, data in saved if kind == const.ITEM_BEFORE]
    if not saved:
        return address(call.arguments[slot])
    return f"[{', '.join(words if len(words) < len(saved) else [*words, '...'])}]"


def _payload(call: RawCall, slot: int) -> str:
    sent, received = call.item(slot, const.ITEM_BEFORE), call.item(slot, const.ITEM_AFTER)
    data, size = (sent, call.arguments[slot + 1]) if received is None else (received, call.result)
    return "..." if data is None else f'"{escape(data)}"{"..." if size > len(data) else ""}'


def _creation_mode(call: RawCall, slot: int) -> str | None:
    creates = call.arguments[slot - 1] & constants.OPEN_CREATES
    return structures.permissions(call.arguments[slot] % 2**16) if creates else None


def _fcntl_argument(call: RawCall, slot: int) -> str | None:
    command, value = constants.FCNTL(call.arguments[1] % 2**32), call.arguments[slot]
    if "LK" in command or command.startswith("0x"):
        return address(value)
    names = {"F_SETFD": constants.DESCRIPTOR_FLAGS, "F_SETFL": constants.OPEN}.get(command)
    return None if "GET" in command else names(value % 2**32) if names else str(signed(value))


def _protocol(call: RawCall, slot: int) -> str:
    family, value = call.arguments[0] % 2**32, call.arguments[slot] % 2**32
    if family in (socket.AF_INET, socket.AF_INET6):
        return constants.IP_PROTOCOL(value)
    return constants.NETLINK_PROTOCOL(value) if family == socket.AF_NETLINK else str(value)


def _socket_option(call: RawCall, slot: int) -> str:
    level, value = (each % 2**32 for each in call.arguments[slot - 1 : slot + 1])
    return constants.SOCKET_OPTIONS.get(level, {}).get(value) or hexadecimal(value)


def _option_value(data: bytes) -> str:
    return structures.integer(data) if len(data) == 4 else "..."


def _socket_length(call: RawCall, slot: int) -> str:
    before, after = call.item(slot, const.ITEM_BEFORE), call.item(slot, const.ITEM_AFTER)
    if before is None:
        return address(call.arguments[slot])
    if after is None or after == before:
        return structures.integer(before)
    return f"{structures.integer(before)[:-1]} => {structures.integer(after)[1:]}"


def _poll_requests(call: RawCall, slot: int) -> str:
    data = call.item(slot, const.ITEM_BEFORE)
    if data is None:
        return address(call.arguments[slot])
    text = structures.poll_requests(data)
    return f"{text[:-1]}, ...]" if call.arguments[slot + 1] % 2**32 > _MAX_POLLED else text


def _descriptor_set(call: RawCall, slot: int) -> str:
    data, limit = call.item(slot, const.ITEM_BEFORE), call.arguments[0] % 2**32
    if data is None:
        return address(call.arguments[slot])
    return f"[{' '.join(str(each) for each in structures.descriptors_in(data) if each < limit)}]"


def _futex_timeout(call: RawCall, slot: int) -> str | None:
    command = constants.FUTEX_COMMANDS.get(call.arguments[1] & 127, "")
    waits = "WAIT" in command or command.startswith("FUTEX_LOCK")
    return KINDS["timespec"].show(call, slot) if waits else None


def _clone_flags(value: int) -> str:
    parts = [constants.CLONE(value & ~0xFF), signal_name(value & 0xFF)]
    return f"flags={'|'.join(part for part in parts if part != '0') or 0}"


def _new_address(call: RawCall, slot: int) -> str | None:
    return address(call.arguments[slot]) if "FIXED" in constants.REMAP(call.arguments[3]) else None


_SOCKET_ADDRESS_BYTES = 128
_SENT = Argument(
    _payload,
    const.FETCH_IN,
    _PAYLOAD_BYTES,
    unit=1,
    count_after=1,
    discreet_fetch=const.FETCH_NOTHING,
)

KINDS: dict[str, Argument] = {
    # Values
    "int": _value(signed),
    "long": _value(lambda value: signed(value, 64)),
    "unsigned": _value(lambda value: value % 2**32),
    "size": _value(int),
    "hex": _value(hexadecimal),
    "address": _value(address),
    "signal": _value(lambda value: signal_name(signed(value))),
    "mode": _value(lambda value: structures.permissions(value % 2**16)),
    "file_mode": _value(lambda value: structures.file_mode(value % 2**16)),
    "clone_flags": _value(_clone_flags),
    **{
        name: _named(names)
        for name, names in vars(constants).items()
        if isinstance(names, constants.Names)
    },
    # Values whose meaning depends on another argument
    "creation_mode": Argument(_creation_mode),
    "fcntl_argument": Argument(_fcntl_argument),
    "protocol": Argument(_protocol),
    "socket_option": Argument(_socket_option),
    "new_address": Argument(_new_address),
    "futex_timeout": Argument(_futex_timeout, const.FETCH_IN, 16),
    # Descriptors
    "fd": Argument(_descriptor, const.FETCH_DESCRIPTOR),
    "directory": Argument(_directory, const.FETCH_DESCRIPTOR),
    ">fds": Argument(_pair, const.FETCH_DESCRIPTOR_PAIR, 8),
    # Memory that the call reads
    "path": _memory(structures.string, const.FETCH_STRING, 0),
    "strings": Argument(_strings, const.FETCH_STRINGS, discreet_fetch=const.FETCH_STRING_COUNT),
    "hidden": Argument(lambda call, slot: "..." if call.arguments[slot] else "NULL"),
    "payload": _SENT,
    "offset": _in(structures.long_integer, 8),
    "timespec": _in(structures.timespec, 16),
    "timeval": _in(structures.timeval, 16),
    "sockaddr": _in(structures.socket_address, _SOCKET_ADDRESS_BYTES, unit=1, after=1),
    # An option of another size could be a key.
    "option": _in(_option_value, 5, unit=1, after=1),
    "sigset": _in(structures.signal_set, 8),
    "sigaction": _in(structures.signal_action, 32),
    "rlimit": _in(structures.resource_limit, 16),
    "epoll_event": _in(structures.epoll_event, 12),
    "clone_args": _in(structures.clone_arguments, 40),
    "fd_set": Argument(_descriptor_set, const.FETCH_IN, 128),
    "pollfds": Argument(_poll_requests, const.FETCH_IN_OUT, 8 * _MAX_POLLED, 8, 1),
    "socklen": Argument(_socket_length, const.FETCH_IN_OUT, 4),
    # Memory that the call writes
    ">payload": replace(_SENT, fetch=const.FETCH_OUT_BY_RESULT, count_after=None),
    ">link": _memory(
        lambda d: structures.string(d + b"\0"), const.FETCH_OUT_BY_RESULT, 256, unit=1
    ),
    ">path": _memory(structures.string, const.FETCH_OUT_BY_RESULT, 256, unit=1),
    ">int": _out(structures.integer, 4),
    ">stat": _out(structures.file_status, 56),
    ">statx": _out(structures.extended_status, 48),
    ">timespec": _out(structures.timespec, 16),
    ">sigset": _out(structures.signal_set, 8),
    ">sigaction": _out(structures.signal_action, 32),
    ">siginfo": _out(structures.signal_info, 28),
    ">rlimit": _out(structures.resource_limit, 16),
    ">status": _out(structures.wait_status, 4),
    ">epoll_events": _memory(structures.epoll_events, const.FETCH_OUT_BY_RESULT, 96, unit=12),
    ">sockaddr": _memory(
        structures.socket_address,
        const.FETCH_OUT_BY_POINTER,
        _SOCKET_ADDRESS_BYTES,
        unit=1,
        after=1,
    ),
    ">option": _memory(_option_value, const.FETCH_OUT_BY_POINTER, 5, unit=1, after=1),
}

"""The kernel's structs that system calls take, in strace's notation.

Each function takes the saved bytes, and raises ValueError if there are too few.
"""

import ctypes
import signal
import socket
from ctypes import c_int32, c_int64, c_uint16, c_uint64

from tracer.arch.cpu import EpollEvent, FileStatus
from tracer.kernel.uapi import (
    CloneArguments,
    ExtendedStatus,
    FaultInfo,
    Internet6Address,
    InternetAddress,
    NetlinkAddress,
    PollRequest,
    ResourceLimit,
    SignalAction,
    SignalInfo,
    Timespec,
)
from tracer.recording.syscalls import constants
from tracer.recording.syscalls.descriptors import escape, socket_name
from tracer.signals import signal_code, signal_name, signals_in
from tracer.structures import array_in

_ALL_SIGNALS = 2**64 - 1
_UNLIMITED = 2**64 - 1


def string(data: bytes) -> str:
    """A string with no NUL was cut short."""
    text, terminator, _ = data.partition(b"\0")
    return f'"{escape(text)}"{"" if terminator else "..."}'


def integer(data: bytes) -> str:
    return f"[{c_int32.from_buffer_copy(data).value}]"


def long_integer(data: bytes) -> str:
    return f"[{c_int64.from_buffer_copy(data).value}]"


def timespec(data: bytes) -> str:
    time = Timespec.from_buffer_copy(data)
    return f"{{tv_sec={time.tv_sec}, tv_nsec={time.tv_nsec}}}"


def timeval(data: bytes) -> str:
    return timespec(data).replace("nsec", "usec")


def permissions(mode: int) -> str:
    return f"0{mode:02o}"


def file_mode(mode: int) -> str:
    kind = constants.FILE_TYPE.get(mode >> 12)
    special = [name for bit, name in constants.SPECIAL_MODES.items() if mode & bit]
    return "|".join([*filter(None, [kind]), *special, permissions(mode & 0o777)])


def file_status(data: bytes) -> str:
    status = FileStatus.from_buffer_copy(data)
    mode, device, detail = status.st_mode, status.st_rdev, f"st_size={status.st_size}"
    if constants.FILE_TYPE.get(mode >> 12) in ("S_IFCHR", "S_IFBLK"):
        major, minor = device >> 8 & 0xFFF, device & 0xFF | device >> 12 & 0xFFFFFF00
        detail = f"st_rdev=makedev({hexadecimal(major)}, {hexadecimal(minor)})"
    return f"{{st_mode={file_mode(mode)}, {detail}, ...}}"


def extended_status(data: bytes) -> str:
    status = ExtendedStatus.from_buffer_copy(data)
    return f"{{stx_mode={file_mode(status.stx_mode)}, stx_size={status.stx_size}, ...}}"


def hexadecimal(value: int) -> str:
    return hex(value) if value else "0"


def address(value: int) -> str:
    return hex(value) if value else "NULL"


def socket_address(data: bytes) -> str:
    family = c_uint16.from_buffer_copy(data).value
    fields = [f"sa_family={constants.FAMILY(family)}"]
    if family == socket.AF_UNIX and data[2:]:
        fields.append(f"sun_path={socket_name(data[2:])}")
    elif family == socket.AF_INET:
        found = InternetAddress.from_buffer_copy(data)
        port, host = socket.ntohs(found.sin_port), bytes(found.sin_addr)
        fields += [f"sin_port=htons({port})", f'sin_addr=inet_addr("{socket.inet_ntoa(host)}")']
    elif family == socket.AF_INET6:
        found = Internet6Address.from_buffer_copy(data)
        host, scope = bytes(found.sin6_addr), data[ctypes.sizeof(found) :][:4]
        fields += [
            f"sin6_port=htons({socket.ntohs(found.sin6_port)})",
            f"sin6_flowinfo=htonl({socket.ntohl(found.sin6_flowinfo)})",
            f'inet_pton(AF_INET6, "{socket.inet_ntop(socket.AF_INET6, host)}", &sin6_addr)',
            f"sin6_scope_id={int.from_bytes(scope, 'little')}",
        ]
    elif family == socket.AF_NETLINK:
        found = NetlinkAddress.from_buffer_copy(data)
        fields.append(f"nl_pid={found.nl_pid}, nl_groups={found.nl_groups:08x}")
    return f"{{{', '.join(fields)}}}"


def signal_set(data: bytes) -> str:
    return _signals(c_uint64.from_buffer_copy(data).value)


def _signals(mask: int) -> str:
    is_inverted = mask.bit_count() >= 64 * 2 // 3
    names = signals_in(mask ^ _ALL_SIGNALS if is_inverted else mask)
    return f"{'~' * is_inverted}[{' '.join(name.removeprefix('SIG') for name in names)}]"


def signal_action(data: bytes) -> str:
    action = SignalAction.from_buffer_copy(data)
    fields = [
        f"sa_handler={constants.HANDLERS.get(action.sa_handler) or hex(action.sa_handler)}",
        f"sa_mask={_signals(action.sa_mask)}",
        f"sa_flags={constants.ACTION(action.sa_flags)}",
    ]
    if "SA_RESTORER" in fields[-1]:
        fields.append(f"sa_restorer={address(action.sa_restorer)}")
    return f"{{{', '.join(fields)}}}"


def wait_status(data: bytes) -> str:
    status = c_int32.from_buffer_copy(data).value
    if status == 0xFFFF:
        return "[{WIFCONTINUED(s)}]"
    if status & 0xFF == 0x7F:
        return f"[{{WIFSTOPPED(s) && WSTOPSIG(s) == {signal_name(status >> 8 & 0xFF)}}}]"
    if status & 0x7F:
        core = " && WCOREDUMP(s)" if status & 0x80 else ""
        return f"[{{WIFSIGNALED(s) && WTERMSIG(s) == {signal_name(status & 0x7F)}{core}}}]"
    return f"[{{WIFEXITED(s) && WEXITSTATUS(s) == {status >> 8 & 0xFF}}}]"


def signal_info(data: bytes) -> str:
    info = SignalInfo.from_buffer_copy(data)
    number, code, status = info.si_signo, info.si_code, info.si_status
    if not number:
        return "{}"
    fields = [f"si_signo={signal_name(number)}", f"si_code={signal_code(number, code)}"]
    if code <= 0 or number == signal.SIGCHLD:
        fields += [f"si_pid={info.si_pid}", f"si_uid={info.si_uid}"]
    elif number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP):
        fields.append(f"si_addr={address(FaultInfo.from_buffer_copy(data).si_addr)}")
    if code > 0 and number == signal.SIGCHLD:
        fields.append(f"si_status={status if code == 1 else signal_name(status)}")
    return f"{{{', '.join(fields)}}}"


def resource_limit(data: bytes) -> str:
    def limit(value: int) -> str:
        if value == _UNLIMITED:
            return "RLIM64_INFINITY"
        return f"{value // 1024}*1024" if value > 1024 and value % 1024 == 0 else str(value)

    limits = ResourceLimit.from_buffer_copy(data)
    return f"{{rlim_cur={limit(limits.rlim_cur)}, rlim_max={limit(limits.rlim_max)}}}"


def poll_requests(data: bytes) -> str:
    requests = [
        f"{{fd={each.fd}, events={constants.POLL(each.events)}}}"
        if each.fd >= 0
        else f"{{fd={each.fd}}}"
        for each in array_in(PollRequest, data)
    ]
    return f"[{', '.join(requests)}]"


def poll_results(data: bytes) -> str:
    ready = [
        f"{{fd={each.fd}, revents={constants.POLL(each.revents)}}}"
        for each in array_in(PollRequest, data)
        if each.revents
    ]
    return f"[{', '.join(ready)}]"


def descriptors_in(data: bytes) -> list[int]:
    bits = int.from_bytes(data, "little")
    return [number for number in range(bits.bit_length()) if bits >> number & 1]


def epoll_event(data: bytes) -> str:
    event = EpollEvent.from_buffer_copy(data)
    events, value = event.events, event.data
    return f"{{events={constants.EPOLL(events)}, data={{u32={value % 2**32}, u64={value}}}}}"


def epoll_events(data: bytes) -> str:
    return f"[{', '.join(epoll_event(bytes(each)) for each in array_in(EpollEvent, data))}]"


def clone_arguments(data: bytes) -> str:
    arguments = CloneArguments.from_buffer_copy(data)
    flags, number = arguments.flags, arguments.exit_signal
    return f"{{flags={constants.CLONE(flags)}, exit_signal={signal_name(number)}, ...}}"

"""The kernel's structs that system calls take, in strace's notation.

Each function takes the saved bytes, and raises struct.error if there are too few.
"""

import signal
import socket
import struct

from tracer.calls import constants
from tracer.calls.descriptors import escape, socket_name
from tracer.capture.signals import signal_code, signal_name, signals_in

_ALL_SIGNALS = 2**64 - 1
_UNLIMITED = 2**64 - 1


def string(data: bytes) -> str:
    """A string with no NUL was cut short."""
    text, terminator, _ = data.partition(b"\0")
    return f'"{escape(text)}"{"" if terminator else "..."}'


def integer(data: bytes) -> str:
    return f"[{struct.unpack_from('i', data)[0]}]"


def long_integer(data: bytes) -> str:
    return f"[{struct.unpack_from('q', data)[0]}]"


def timespec(data: bytes) -> str:
    return "{{tv_sec={}, tv_nsec={}}}".format(*struct.unpack_from("qq", data))


def timeval(data: bytes) -> str:
    return timespec(data).replace("nsec", "usec")


def permissions(mode: int) -> str:
    return f"0{mode:02o}"


def file_mode(mode: int) -> str:
    kind = constants.FILE_TYPE.get(mode >> 12)
    special = [name for bit, name in constants.SPECIAL_MODES.items() if mode & bit]
    return "|".join([*filter(None, [kind]), *special, permissions(mode & 0o777)])


def file_status(data: bytes) -> str:
    mode, device, size = struct.unpack_from("24xI12xQq", data)
    detail = f"st_size={size}"
    if constants.FILE_TYPE.get(mode >> 12) in ("S_IFCHR", "S_IFBLK"):
        major, minor = device >> 8 & 0xFFF, device & 0xFF | device >> 12 & 0xFFFFFF00
        detail = f"st_rdev=makedev({hexadecimal(major)}, {hexadecimal(minor)})"
    return f"{{st_mode={file_mode(mode)}, {detail}, ...}}"


def extended_status(data: bytes) -> str:
    mode, size = struct.unpack_from("28xH10xQ", data)
    return f"{{stx_mode={file_mode(mode)}, stx_size={size}, ...}}"


def hexadecimal(value: int) -> str:
    return hex(value) if value else "0"


def address(value: int) -> str:
    return hex(value) if value else "NULL"


def socket_address(data: bytes) -> str:
    (family,) = struct.unpack_from("H", data)
    fields = [f"sa_family={constants.FAMILY(family)}"]
    if family == socket.AF_UNIX and data[2:]:
        fields.append(f"sun_path={socket_name(data[2:])}")
    elif family == socket.AF_INET:
        port, host = struct.unpack_from("!2xH4s", data)
        fields += [f"sin_port=htons({port})", f'sin_addr=inet_addr("{socket.inet_ntoa(host)}")']
    elif family == socket.AF_INET6:
        port, flow, host = struct.unpack_from("!2xHI16s", data)
        fields += [
            f"sin6_port=htons({port})",
            f"sin6_flowinfo=htonl({flow})",
            f'inet_pton(AF_INET6, "{socket.inet_ntop(socket.AF_INET6, host)}", &sin6_addr)',
            f"sin6_scope_id={int.from_bytes(data[24:28], 'little')}",
        ]
    elif family == socket.AF_NETLINK:
        fields.append("nl_pid={}, nl_groups={:08x}".format(*struct.unpack_from("4xiI", data)))
    return f"{{{', '.join(fields)}}}"


def signal_set(data: bytes) -> str:
    (mask,) = struct.unpack_from("Q", data)
    is_inverted = mask.bit_count() >= 64 * 2 // 3
    names = signals_in(mask ^ _ALL_SIGNALS if is_inverted else mask)
    return f"{'~' * is_inverted}[{' '.join(name.removeprefix('SIG') for name in names)}]"


def signal_action(data: bytes) -> str:
    handler, flags, restorer = struct.unpack_from("QQQ", data)
    fields = [
        f"sa_handler={constants.HANDLERS.get(handler) or hex(handler)}",
        f"sa_mask={signal_set(data[24:])}",
        f"sa_flags={constants.ACTION(flags)}",
    ]
    if "SA_RESTORER" in fields[-1]:
        fields.append(f"sa_restorer={address(restorer)}")
    return f"{{{', '.join(fields)}}}"


def wait_status(data: bytes) -> str:
    (status,) = struct.unpack_from("i", data)
    if status == 0xFFFF:
        return "[{WIFCONTINUED(s)}]"
    if status & 0xFF == 0x7F:
        return f"[{{WIFSTOPPED(s) && WSTOPSIG(s) == {signal_name(status >> 8 & 0xFF)}}}]"
    if status & 0x7F:
        core = " && WCOREDUMP(s)" if status & 0x80 else ""
        return f"[{{WIFSIGNALED(s) && WTERMSIG(s) == {signal_name(status & 0x7F)}{core}}}]"
    return f"[{{WIFEXITED(s) && WEXITSTATUS(s) == {status >> 8 & 0xFF}}}]"


def signal_info(data: bytes) -> str:
    number, code, pid, uid, status = struct.unpack_from("i4xi4xiIi", data)
    if not number:
        return "{}"
    fields = [f"si_signo={signal_name(number)}", f"si_code={signal_code(number, code)}"]
    if code <= 0 or number == signal.SIGCHLD:
        fields += [f"si_pid={pid}", f"si_uid={uid}"]
    elif number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP):
        fields.append(f"si_addr={address(struct.unpack_from('16xQ', data)[0])}")
    if code > 0 and number == signal.SIGCHLD:
        fields.append(f"si_status={status if code == 1 else signal_name(status)}")
    return f"{{{', '.join(fields)}}}"


def resource_limit(data: bytes) -> str:
    def limit(value: int) -> str:
        if value == _UNLIMITED:
            return "RLIM64_INFINITY"
        return f"{value // 1024}*1024" if value > 1024 and value % 1024 == 0 else str(value)

    return "{{rlim_cur={}, rlim_max={}}}".format(*map(limit, struct.unpack_from("QQ", data)))


def poll_requests(data: bytes) -> str:
    requests = [
        f"{{fd={fd}, events={constants.POLL(events)}}}" if fd >= 0 else f"{{fd={fd}}}"
        for fd, events, _ in struct.iter_unpack("iHH", data)
    ]
    return f"[{', '.join(requests)}]"


def poll_results(data: bytes) -> str:
    ready = [
        f"{{fd={fd}, revents={constants.POLL(events)}}}"
        for fd, _, events in struct.iter_unpack("iHH", data)
        if events
    ]
    return f"[{', '.join(ready)}]"


def descriptors_in(data: bytes) -> list[int]:
    bits = int.from_bytes(data, "little")
    return [number for number in range(bits.bit_length()) if bits >> number & 1]


def epoll_event(data: bytes) -> str:
    events, value = struct.unpack_from("=IQ", data)
    return f"{{events={constants.EPOLL(events)}, data={{u32={value % 2**32}, u64={value}}}}}"


def epoll_events(data: bytes) -> str:
    return f"[{', '.join(epoll_event(data[at:]) for at in range(0, len(data), 12))}]"


def clone_arguments(data: bytes) -> str:
    flags, number = struct.unpack_from("Q24xQ", data)
    return f"{{flags={constants.CLONE(flags)}, exit_signal={signal_name(number)}, ...}}"

"""What a descriptor stood for when a call used it: a path, a pipe or a connection."""

import socket
import stat
from dataclasses import dataclass
from typing import Any

from tracer.abi import const, decode, path_of, struct
from tracer.recording.syscalls.record import RawCall

# A fixed list, because asking libc could go through the very name service that is broken.
_SERVICES = {
    22: "ssh",
    25: "smtp",
    53: "dns",
    80: "http",
    88: "kerberos",
    111: "portmap",
    123: "ntp",
    389: "ldap",
    443: "https",
    445: "smb",
    514: "syslog",
    636: "ldaps",
    2049: "nfs",
    3268: "ldap",
    3269: "ldaps",
    3306: "mysql",
    5432: "postgresql",
    5672: "amqp",
    6379: "redis",
    6444: "sge_qmaster",
    6445: "sge_execd",
    11211: "memcached",
}
_PROTOCOLS = {socket.IPPROTO_TCP: "TCP", socket.IPPROTO_UDP: "UDP"}
_FAMILIES = {socket.AF_NETLINK: "NETLINK", socket.AF_PACKET: "PACKET"}
_ESCAPES = {9: "\\t", 10: "\\n", 11: "\\v", 12: "\\f", 13: "\\r", 34: '\\"', 92: "\\\\"}
_QUOTED = [_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in range(256)]


@dataclass(frozen=True)
class Descriptor:
    """What a descriptor refers to, and a socket's peer."""

    text: str
    # The other end of a connected or named socket.
    peer: str | None = None


def escape(data: bytes) -> str:
    return data.decode("latin-1").translate(_QUOTED)


def socket_name(name: bytes) -> str:
    """A name that starts with NUL is abstract."""
    if name[:1] == b"\0":
        return f'@"{escape(name[1:])}"'
    return '"' + escape(name.partition(b"\0")[0]) + '"'


def describe(call: RawCall, slot: int) -> Descriptor | None:
    """Returns what a call's descriptor referred to, or None if it was not open."""
    saved = call.item(slot, const.ITEM_DESCRIPTOR)
    if saved is None:
        return None
    found = decode(struct.descriptor, saved)
    if stat.S_ISSOCK(found.mode):
        if found.family == socket.AF_UNIX:
            name = call.item(slot, const.ITEM_SOCKET_NAME)
            peer = socket_name(name) if name else None
            return Descriptor(f"UNIX {peer or found.inode}", peer)
        if found.family in (socket.AF_INET, socket.AF_INET6):
            return _internet_socket(found)
        return Descriptor(f"{_FAMILIES.get(found.family, 'socket')} {found.inode}")

    path = path_of(decode(struct.path_names, call.item(slot, const.ITEM_PATH) or b""))
    if stat.S_ISFIFO(found.mode) and path in ("/", ".../"):
        return Descriptor(f"pipe:[{found.inode}]")
    if path.startswith("/[") and path.endswith("]"):
        return Descriptor(f"anon_inode:{path[1:]}")
    return Descriptor(escape(path.encode(errors="surrogateescape")))


def _internet_socket(found: Any) -> Descriptor:
    def endpoint(address: Any, port: int) -> str:
        if found.family == socket.AF_INET:
            return f"{socket.inet_ntoa(bytes(address)[:4])}:{port}"
        return f"[{socket.inet_ntop(socket.AF_INET6, bytes(address))}]:{port}"

    protocol = _PROTOCOLS.get(found.protocol, "IP")
    remote_port = int.from_bytes(bytes(found.remote_port), "big")
    local = f" {endpoint(found.local, found.local_port)}" if found.local_port else ""
    if not remote_port:
        return Descriptor(protocol + local)
    remote, service = endpoint(found.remote, remote_port), _SERVICES.get(remote_port)
    if not service:
        return Descriptor(f"{protocol}{local} -> {remote}", remote)
    return Descriptor(f"{protocol}{local} -> {remote} {service}", f"{remote} ({service})")

"""System calls that Python's os module lacks, always or when built against an old C library."""

import ctypes
import os

from tracer.arch.cpu import SYSTEM_CALLS

_MFD_CLOEXEC = 1

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
libc.syscall.argtypes = [ctypes.c_long] * 7


def system_call(number: int, *arguments: int) -> int:
    result: int = libc.syscall(number, *arguments, *[0] * (6 - len(arguments)))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def memfd_create(name: str) -> int:
    text = ctypes.create_string_buffer(name.encode())
    return system_call(SYSTEM_CALLS["memfd_create"], ctypes.addressof(text), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return system_call(SYSTEM_CALLS["pidfd_open"], pid)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    system_call(SYSTEM_CALLS["pidfd_send_signal"], descriptor, number)

"""What a host needs before anything can be traced, each with its remedy."""

import contextlib
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from tracer.arch.cpu import MACHINE, MACHINE_NAME
from tracer.binary.dwarf import load_library
from tracer.errors import MemtraceError
from tracer.kernel.btf import KERNEL_BTF

_BCC_PLACES = (
    "usr/lib/python3/dist-packages",
    "usr/lib*/python3*/site-packages",
    "usr/local/lib*/python3*/*-packages",
)
# CAP_SYS_ADMIN stands in for CAP_BPF and CAP_PERFMON, and /proc/PID/map_files needs it anyway.
_CAPABILITIES = {"CAP_DAC_OVERRIDE": 1, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21}
_LOCKDOWN = Path("/sys/kernel/security/lockdown")
_ALL_USERS = ["0", "0", "4294967295"]
UPROBE_SOURCE = Path("/sys/bus/event_source/devices/uprobe")


def find_bcc() -> Path:
    """The distribution's bcc package. The one on PyPI has no libbcc.py."""
    for place in _BCC_PLACES:
        for binding in sorted(Path("/").glob(f"{place}/bcc/libbcc.py")):
            return binding.parent
    raise MemtraceError(
        "bcc is not installed.",
        "Run `sudo apt-get install python3-bpfcc` (or `sudo dnf install python3-bcc`). "
        "Do not use pip: its `bcc` is an unrelated package.",
    )


def check_proc() -> str:
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            return "/proc shows memtrace's own PID namespace"
    raise MemtraceError(
        "/proc does not belong to memtrace's PID namespace, so its pids would be the wrong ones.",
        "Mount one that does: add `--mount-proc` to unshare, or `-m` to nsenter.",
    )


def _check_machine() -> str:
    if platform.machine() != MACHINE:
        raise MemtraceError(
            f"memtrace traces only on {MACHINE_NAME}, and this is {platform.machine()}.",
            "Use bcc's memleak or strace on this host.",
        )
    return f"Linux {platform.release()} on {MACHINE_NAME}"


def _check_privileges() -> str:
    status = Path("/proc/self/status").read_text()
    held = int(re.findall(r"CapEff:\s*(\w+)", status)[0], 16)
    missing = [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    if missing and os.geteuid():
        raise MemtraceError(
            "Tracing needs root.", f"Run `sudo memtrace {shlex.join(sys.argv[1:])}`."
        )
    if missing:
        raise MemtraceError(
            f"memtrace runs as root, but without {' and '.join(missing)}.",
            "Run it on the host, or in a container started with `--privileged --pid=host`.",
        )
    users = Path("/proc/self/uid_map")
    if users.exists() and users.read_text().split() != _ALL_USERS:
        raise MemtraceError(
            "memtrace runs in a user namespace, whose root may not load BPF programs.",
            "Run it as the host's root. It can trace a container's processes from there.",
        )
    return "root, with the capabilities that tracing needs"


def _check_lockdown() -> str:
    if _LOCKDOWN.exists() and "[confidentiality]" in _LOCKDOWN.read_text():
        raise MemtraceError(
            "The kernel is in lockdown (confidentiality), which forbids BPF to read its memory.",
            "Boot with `lockdown=integrity`, which allows tracing.",
        )
    return "no lockdown that forbids tracing"


def _check_btf() -> str:
    if not KERNEL_BTF.is_file() or not KERNEL_BTF.stat().st_size:
        raise MemtraceError(
            f"The kernel has no BTF: {KERNEL_BTF} is missing.",
            "Boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as those of Debian 11, Ubuntu "
            "20.10 and later are. In a container, mount /sys.",
        )
    return f"BTF at {KERNEL_BTF}"


def _check_uprobes() -> str:
    if not UPROBE_SOURCE.is_dir():
        raise MemtraceError(
            f"The kernel has no uprobes: {UPROBE_SOURCE} is missing.",
            "Boot a kernel built with CONFIG_UPROBE_EVENTS=y, as distributions' kernels are.",
        )
    return "uprobes"


def _check_libdw() -> str:
    try:
        load_library()
    except OSError:
        raise MemtraceError(
            "libdw, which reads files and lines from debug information, is not installed.",
            "Run `sudo apt-get install libdw1` (or `sudo dnf install elfutils-libs`).",
        ) from None
    return "libdw"


CHECKS: tuple[Callable[[], str], ...] = (
    _check_machine,
    check_proc,
    _check_privileges,
    _check_lockdown,
    _check_btf,
    _check_uprobes,
    _check_libdw,
    lambda: f"bcc at {find_bcc()}",
)


def require_tracing() -> None:
    for check in CHECKS:
        check()


def can_trace() -> bool:
    try:
        require_tracing()
    except MemtraceError:
        return False
    return True

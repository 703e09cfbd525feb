"""Python's reading of each C structure is the compiler's."""

import ctypes
import re

import pytest
from harness import output_of

from tracer.abi import BPF_SOURCES, const, struct
from tracer.arch.x86_64 import layouts
from tracer.arch.x86_64.registers import REGISTERS, register_offset
from tracer.kernel import uapi

HEADERS = """
    linux/bpf.h linux/btf.h linux/perf_event.h linux/sched.h linux/netlink.h netinet/in.h poll.h
    signal.h stddef.h sys/epoll.h sys/resource.h sys/socket.h sys/stat.h sys/uio.h time.h
    elf.h linux/unix_diag.h sys/procfs.h
"""
# The first three are newer than Debian 12's headers, and the last is in no header for programs.
# The integration tests pass each of them to the kernel.
NOT_IN_HEADERS = ("pidfd_info", "pm_scan_arg", "uprobe_multi", "k_sigaction")
STRUCTURES = {
    name: kind
    for name, kind in (vars(uapi) | vars(layouts)).items()
    if hasattr(kind, "_fields_") and kind.__name__ not in NOT_IN_HEADERS
}


def complaints(preamble, claims, *flags):
    source = preamble + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ("gcc", "-std=gnu11", "-fsyntax-only", "-w", *flags, "-xc", "-")
    return output_of(*command, input=source).stderr


def test_what_is_shared_with_bpf():
    claims = [f"{name} == {value}ULL" for name, value in vars(const).items()]
    for name, kind in vars(struct).items():
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(kind)}")
        claims += [
            f"offsetof(struct {name}, {member}) == {getattr(kind, member).offset}"
            for member, _ in kind._fields_
        ]
    claims += [
        f"offsetof(struct user_regs_struct, {name}) == {register_offset(name)}"
        for name in REGISTERS
    ]
    preamble = '#include <sys/user.h>\n#include "linux/kconfig.h"\n#include "shared.h"\n'
    assert len(claims) > 100
    assert complaints(preamble, claims, f"-I{BPF_SOURCES}", f"-I{BPF_SOURCES}/include") == ""


@pytest.mark.parametrize("name", STRUCTURES)
def test_what_is_shared_with_linux(name):
    kind = STRUCTURES[name]
    outer, dot, inner = kind.__name__.partition(".")
    c_type = "union bpf_attr" if outer == "bpf_attr" else f"struct {outer}"
    if outer.startswith(("siginfo_t", "Elf64_")):
        c_type = outer
    claims = []
    for member, _ in kind._fields_:
        if not member.startswith("_") and member not in NOT_IN_HEADERS:
            path, place = f"{inner}{dot}{member}", getattr(kind, member)
            claims.append(f"offsetof({c_type}, {path}) == {place.offset}")
            claims.append(f"sizeof((({c_type} *)0)->{path}) == {place.size}")
    preamble = re.sub(r" *(\S+)", r"#include <\1>\n", HEADERS)
    assert claims
    assert complaints(preamble, claims, "-D_GNU_SOURCE") == ""

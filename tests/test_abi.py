"""Python's reading of bpf/shared.h is the compiler's."""

import ctypes
import subprocess

from tracer.abi import BPF_SOURCES, const, struct
from tracer.target.x86_64 import REGISTERS, register_offset


def test_layouts_and_constants_equal_gccs():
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
    source = '#include <sys/user.h>\n#include "linux/kconfig.h"\n#include "shared.h"\n'
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    includes = (f"-I{BPF_SOURCES}", f"-I{BPF_SOURCES}/include")
    command = ["gcc", "-std=gnu11", "-fsyntax-only", "-w", *includes, "-xc", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert (len(claims) > 100, result.stderr) == (True, "")

"""Assembles the code that runs in the target, so that no binary is kept in the package."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracer.binary.elf import ElfFile
from tracer.errors import MemtraceError
from tracer.libc import memfd_create


@dataclass(frozen=True)
class Code:
    content: bytes
    labels: dict[str, int]


def require_assembler() -> str:
    if not (assembler := shutil.which("as")):
        raise MemtraceError(
            "--fast assembles its gate, and `as` is not installed.",
            "Run `sudo apt-get install binutils`, or use --sample 256k, which needs no gate.",
        )
    return assembler


def assemble(source: str, symbols: Mapping[str, int], more_lines: Sequence[str] = ()) -> Code:
    lines = [f".set {name}, {value:#x}" for name, value in symbols.items()]
    text = "\n".join([*lines, Path(__file__).with_name(source).read_text(), *more_lines, ""])
    output = memfd_create("assembled")
    command = [require_assembler(), "--64", "-o", f"/proc/self/fd/{output}"]
    result = subprocess.run(command, input=text, text=True, capture_output=True, pass_fds=[output])
    if result.returncode:
        os.close(output)
        raise MemtraceError(
            f"`as` could not assemble {source}: {result.stderr[-300:]}", "Report a bug."
        )
    elf = ElfFile(output, source)
    return Code(
        elf.contents(".text"),
        {each.name: each.address for each in elf.symbols.matching(r"[a-z]\w+")},
    )

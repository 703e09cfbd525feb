"""Turns the files of bpf/ into bytecode for the running kernel, once: the result is cached."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tracer.abi import BPF_SOURCES
from tracer.arch.cpu import MACHINE
from tracer.cache import cached
from tracer.errors import MemtraceError
from tracer.kernel.btf import KERNEL_BTF, KernelTypes, running_kernel_types
from tracer.kernel.requirements import find_bcc

_INCLUDE = re.compile(r'#include "(.+)"')
_SEARCH_PATH = (BPF_SOURCES, BPF_SOURCES / "arch" / MACHINE)
# A file offers more helpers than one program uses, and a program need not use its context.
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-function", "-Wno-unused-parameter")
_WORKER = Path(__file__).with_name("bcc_compile.py")


def compile_files(files: Sequence[str]) -> dict[str, Any]:
    """Returns the `maps` and `programs` that these files define, and the compiler's `warnings`."""
    included: set[str] = set()
    source = "".join(line for name in files for line in _expanded(name, included))
    bcc = find_bcc()
    key = f"{source}{bcc}{(bcc / 'libbcc.py').stat().st_mtime}{_digest_of_inputs()}"
    compiled: dict[str, Any] = json.loads(cached("bpf", key, lambda: _run_bcc(bcc, source)))
    return compiled


def _expanded(name: str, included: set[str]) -> Iterator[str]:
    """Yields a file's lines with its includes in place, each file once.

    The preprocessor cannot do that, since bcc rewrites map calls only in its main file.
    """
    if name in included:
        return
    included.add(name)
    path = next(folder / name for folder in _SEARCH_PATH if (folder / name).exists())
    yield f'#line 1 "{name}"\n'
    for number, line in enumerate(path.read_text().splitlines(keepends=True), 1):
        if include := _INCLUDE.match(line):
            yield from _expanded(include[1], included)
            yield f'#line {number + 1} "{name}"\n'
        else:
            yield line


def _digest_of_inputs() -> str:
    """Hashes what the bytecode depends on beside its source: the kernel, the headers and this
    compiler.
    """
    headers = sorted(each for each in (BPF_SOURCES / "include").rglob("*") if each.is_file())
    code = (Path(__file__), _WORKER, _WORKER.with_name("btf.py"))
    digest = hashlib.sha256()
    for path in (KERNEL_BTF, *headers, *code):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _kernel_definitions(source: str, types: KernelTypes) -> list[str]:
    found = {f"SIZE_{name}": types.size(name) for name in re.findall(r"\bSIZE_([a-z]\w+)", source)}
    for name, member in set(re.findall(r"\bOFFSET_([a-z]\w*?)__(\w+)", source)):
        found[f"OFFSET_{name}__{member}"] = types.offset(name, member)
    optional = set(re.findall(r"\bHAS\((\w+)\)", source))
    return [
        f"-D{name}={'(-1)' if value is None else value}"
        for name, value in found.items()
        if value is not None or name in optional
    ]


def _run_bcc(bcc: Path, source: str) -> bytes:
    flags = [*_WARNINGS, *_kernel_definitions(source, running_kernel_types())]
    worker = subprocess.run(
        [sys.executable, "-I", "-S", "-B", _WORKER],
        input=json.dumps({"bcc": str(bcc), "source": source, "flags": flags}).encode(),
        env=os.environ | {"BCC_KERNEL_SOURCE": str(BPF_SOURCES)},
        capture_output=True,
    )
    if worker.returncode:
        log = worker.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
        errors = [line for line in log if "error" in line or "could not" in line] or log[-1:]
        raise MemtraceError(
            f"bcc could not compile memtrace's programs: {'; '.join(errors[:3])}",
            "Run `sudo memtrace doctor`, and put its output in a bug report.",
        )
    warnings = re.findall(r".*: warning: .*", worker.stderr.decode(errors="replace"))
    return json.dumps(json.loads(worker.stdout) | {"warnings": warnings}).encode()

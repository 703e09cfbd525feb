"""Turns the files of bpf/ into bytecode for the running kernel, once: the result is cached."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracer.abi import BPF_SOURCES
from tracer.cache import cached
from tracer.errors import MemtraceError
from tracer.kernel.btf import KERNEL_BTF, KernelTypes, running_kernel_types
from tracer.kernel.requirements import find_bcc

_HEADERS = ("shared.h", "kernel.h", "x86_64.h")
_WORKER = Path(__file__).with_name("bcc_compile.py")


def compile_files(files: Sequence[str]) -> dict[str, Any]:
    """Returns the `maps` and `programs` that these files define together."""
    # bcc rewrites map calls only in its main file, so the files are joined and not included.
    source = "".join(
        f'#line 1 "{name}"\n{(BPF_SOURCES / name).read_text()}' for name in (*_HEADERS, *files)
    )
    bcc = find_bcc()
    key = f"{source}{bcc}{(bcc / 'libbcc.py').stat().st_mtime}{_digest_of_inputs()}"
    compiled: dict[str, Any] = json.loads(cached("bpf", key, lambda: _run_bcc(bcc, source)))
    return compiled


def _digest_of_inputs() -> str:
    """All else that the bytecode depends on: the kernel, the headers, and this compiler."""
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
    flags = ["-w", *_kernel_definitions(source, running_kernel_types())]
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
    return worker.stdout

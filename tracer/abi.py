"""The constants and structs of bpf/shared.h, read from that file so that they cannot drift."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tracer.structures import structure

_PACKAGE = Path(__file__).parent
# A wheel carries the sources inside the package; a checkout has them beside it.
BPF_SOURCES = _PACKAGE / "bpf" if (_PACKAGE / "bpf").is_dir() else _PACKAGE.parent / "bpf"

_SCALARS: dict[str, Any] = {
    "char": ctypes.c_uint8,
    **{f"u{bits}": getattr(ctypes, f"c_uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)},
}


def _read_header(text: str) -> tuple[dict[str, int], dict[str, Any]]:
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    constants = {name: int(value, 0) for name, value in re.findall(r"#define (\w+) (\w+)", text)}
    for body in re.findall(r"enum \w+ \{(.*?)\}", text, flags=re.DOTALL):
        constants |= {name: value for value, name in enumerate(re.findall(r"\w+", body))}
    structs: dict[str, Any] = {}
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", text, flags=re.DOTALL):
        fields = []
        for kind, member, length in re.findall(r"(\w+) (\w+)(?:\[(\w+)\])?;", body):
            element = _SCALARS.get(kind) or structs[kind]
            count = length and (constants.get(length) or int(length))
            fields.append((member, element * count if count else element))
        structs[name] = structure(name, **dict(fields))
    return constants, structs


_constants, _structs = _read_header((BPF_SOURCES / "shared.h").read_text())
const = SimpleNamespace(**_constants)
struct = SimpleNamespace(**_structs)


def decode(kind: Any, record: bytes) -> Any:
    """Reads a struct whose unused tail may have been left off."""
    return kind.from_buffer_copy(record.ljust(ctypes.sizeof(kind), b"\0"))


def path_of(path: Any) -> str:
    """Spells out a struct path_names."""
    names = [name for name in bytes(path.names)[: path.length].split(b"\0")[:-1] if name]
    is_whole = path.complete and sum(len(name) + 1 for name in names) == path.length
    start = b"/" if is_whole else b".../"
    return (start + b"/".join(reversed(names))).decode(errors="surrogateescape")

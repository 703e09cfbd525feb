"""Compiles C with bcc, in a process of its own: JSON in, JSON out.

LLVM takes over 100 MB and never gives it back, so the tracing process does not load it. This is
the only code that imports bcc, and it imports it by path, without the packages around it.
"""

import ctypes
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def _import_bcc(package: Path) -> Any:
    spec = importlib.util.spec_from_file_location("bcc", package / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["bcc"] = bcc = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bcc)
    return bcc


def _compile(bcc: Any, source: str, flags: list[str]) -> dict[str, Any]:
    compiled = bcc.BPF(text=source.encode(), cflags=flags)

    def ask(function: str, result: Any, *index: int) -> Any:
        call = bcc.libbcc.lib[f"bpf_{function}"]
        call.restype = result
        return call(ctypes.c_void_p(compiled.module), *map(ctypes.c_size_t, index))

    maps = {
        ask("table_name", ctypes.c_char_p, index).decode(): {
            "placeholder": ask("table_fd_id", ctypes.c_int, index),
            "type": ask("table_type_id", ctypes.c_int, index),
            "key_size": ask("table_key_size_id", ctypes.c_size_t, index),
            "value_size": ask("table_leaf_size_id", ctypes.c_size_t, index),
            "capacity": ask("table_max_entries_id", ctypes.c_size_t, index),
            "flags": ask("table_flags_id", ctypes.c_int, index),
        }
        for index in range(ask("num_tables", ctypes.c_size_t))
    }
    names = [
        ask("function_name", ctypes.c_char_p, index)
        for index in range(ask("num_functions", ctypes.c_size_t))
    ]
    programs = {name.decode(): bytes(compiled.dump_func(name)).hex() for name in names}
    return {"maps": maps, "programs": programs}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    result = _compile(_import_bcc(Path(job["bcc"])), job["source"], job["flags"])
    print(json.dumps(result), flush=True)
    # bcc's exit hook needs a mounted tracefs.
    os._exit(0)

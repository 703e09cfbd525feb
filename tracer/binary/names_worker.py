"""Reads DWARF and demangles names, in a process of its own: one line of JSON in, one out.

Both are C code that parses what a target's owner wrote. Here that code runs without root, and a
crash or an endless loop costs only the names of one module.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from typing import Any

import drgn

from tracer.binary.demangle import demangle

_NOBODY = 65534
_MAX_MEMORY_BYTES = 16 * 2**30
_MAX_SECONDS = 60


def _source_lines(descriptor: int, addresses: list[int]) -> list[list[Any]]:
    program = drgn.Program(drgn.Platform(drgn.Architecture.X86_64))
    # The other finder would ask a debuginfod server.
    program.set_enabled_debug_info_finders(["standard"])
    module = program.extra_module("module", create=True)
    module.address_range = (2**48, 2**49)
    module.try_file("module", fd=descriptor, force=True)
    if module.debug_file_status == drgn.ModuleFileStatus.WANT_SUPPLEMENTARY:
        program.load_module_debug_info(module)
    lines: list[list[Any]] = [[] for _ in addresses]
    if (bias := module.debug_file_bias) is not None:
        for address, found in zip(addresses, lines, strict=True):
            with contextlib.suppress(Exception):
                places = program.source_location(address + bias)
                found += [(place.name, place.filename or None, place.line or None) for place in places]
    return lines


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    for line in sys.stdin:
        signal.alarm(_MAX_SECONDS)
        job = json.loads(line)
        if "symbols" in job:
            print(json.dumps([demangle(symbol) for symbol in job["symbols"]]), flush=True)
        else:
            print(json.dumps(_source_lines(job["file"], job["addresses"])), flush=True)

"""Reads DWARF and demangles names, in a process of its own: one line of JSON in, one out.

Both are C code that parses what a target's owner wrote. Here that code runs without root, and a
crash or an endless loop costs only the names of one module.
"""

import json
import os
import resource
import signal
import sys

from tracer.binary.demangle import demangle
from tracer.binary.dwarf import Dwarf

_NOBODY = 65534
_MAX_MEMORY_BYTES = 16 * 2**30
_MAX_SECONDS = 60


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
        places = []
        if "file" in job:
            places = list(map(Dwarf(job["file"]).places, job["addresses"]))
        inlined = {name for chain in places for name, *_ in chain if name}
        readable = {symbol: demangle(symbol) for symbol in (*job["symbols"], *inlined)}
        print(json.dumps({"places": places, "readable": readable}), flush=True)

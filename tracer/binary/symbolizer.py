"""From addresses in ELF files to named frames, with inlined calls, files and lines."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tracer.binary.debug_files import find_debug_file, has_dwarf, mini_debug_file
from tracer.binary.elf import ElfFile
from tracer.binary.symbols import Symbol, SymbolTable
from tracer.capture.stacks import Frame

# An address, and whether it is an interrupted instruction and not a return address.
CodeAddress = tuple[int, bool]
# The worker imports from where this process does, and never from the current folder.
_WORKER = "import sys; sys.path[:] = sys.argv[1:]; from tracer.binary import names_worker as w; w.main()"


class Names:
    """Everything that can name the addresses of one file."""

    def __init__(self, elf: ElfFile, module: str, roots: Sequence[str] = ("/",)) -> None:
        self.elf = elf
        self.module = module
        self._roots = roots

    @functools.cached_property
    def dwarf(self) -> ElfFile | None:
        return next((file for file in self._files if has_dwarf(file)), None)

    @functools.cached_property
    def tables(self) -> list[SymbolTable]:
        return [table for table in (self.elf.exports, *(f.symbols for f in self._files)) if table]

    def covering(self, address: int) -> Symbol | None:
        return next(filter(None, (table.covering(address) for table in self.tables)), None)

    @functools.cached_property
    def _files(self) -> list[ElfFile]:
        if has_dwarf(self.elf):
            return [self.elf]
        other = find_debug_file(self.elf, self._roots) or mini_debug_file(self.elf)
        return [self.elf, other] if other else [self.elf]


def name_addresses(
    wanted: Mapping[Names, Sequence[CodeAddress]],
) -> dict[Names, list[tuple[Frame, ...]]]:
    """The frames of each address, innermost first: more than one where calls were inlined."""
    # The call is the instruction before a return address.
    calls = {names: [at - 1 + exact for at, exact in each] for names, each in wanted.items()}
    symbols = {names: [names.covering(at) for at in each] for names, each in calls.items()}
    jobs: dict[tuple[Names, str], dict[str, Any]] = {}
    for names in wanted:
        if names.dwarf:
            jobs[names, "lines"] = {"file": names.dwarf.fd, "addresses": calls[names]}
        if raw := _needing_work(symbol.name for symbol in symbols[names] if symbol):
            jobs[names, "names"] = {"symbols": raw}
    results = dict(zip(jobs, _run_jobs(list(jobs.values())), strict=True))

    frames = {}
    for names, addresses in wanted.items():
        raw = jobs.get((names, "names"), {}).get("symbols", [])
        readable = dict(zip(raw, results.get((names, "names")) or raw, strict=True))
        lines = results.get((names, "lines")) or [[]] * len(addresses)
        frames[names] = [
            _frames(names, address, symbol, readable, places)
            for address, symbol, places in zip(addresses, symbols[names], lines, strict=True)
        ]
    return frames


def readable_names(symbols: Iterable[str]) -> dict[str, str]:
    """Demangles those of the symbols that need it."""
    raw = _needing_work(symbols)
    return dict(zip(raw, _run_jobs([{"symbols": raw}])[0] or raw, strict=True)) if raw else {}


def _needing_work(symbols: Iterable[str]) -> list[str]:
    return sorted({name for name in symbols if name.startswith(("_Z", "_R")) or "." in name})


def _frames(
    names: Names,
    code: CodeAddress,
    symbol: Symbol | None,
    readable: Mapping[str, str],
    places: Sequence[Sequence[Any]],
) -> tuple[Frame, ...]:
    address, exact = code
    frame = functools.partial(
        Frame, module=names.module, offset=address, build_id=names.elf.build_id, exact=exact
    )
    *inlined, (function, file, line) = places or [(None, None, None)]
    outer = frame(function, file=file, line=line)
    if symbol:
        outer = frame(
            readable.get(symbol.name, symbol.name),
            file=file,
            line=line,
            symbol=symbol.name,
            function_offset=address - symbol.address,
        )
    return (*(frame(name, file=at, line=row, inlined=True) for name, at, row in inlined), outer)


def _run_jobs(jobs: Sequence[dict[str, Any]]) -> list[Any]:
    """A job that ends the worker has None for a result, and a new worker takes the rest."""
    results: list[Any] = []
    while remaining := jobs[len(results) :]:
        worker = subprocess.run(
            [sys.executable, "-I", "-c", _WORKER, *sys.path],
            input="".join(f"{json.dumps(job)}\n" for job in remaining).encode(),
            pass_fds=[job["file"] for job in remaining if "file" in job],
            capture_output=True,
            # Ctrl-C asks for the report, which this worker is a part of.
            start_new_session=True,
        )
        results += [json.loads(line) for line in worker.stdout.split(b"\n")[:-1]]
        if len(results) < len(jobs):
            results.append(None)
    return results

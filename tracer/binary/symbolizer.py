"""From addresses in ELF files to named frames, with inlined calls, files and lines."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tracer.binary.debug_files import find_debug_file, has_dwarf, mini_debug_file
from tracer.binary.elf import ElfFile
from tracer.binary.go_code import GoCode, find_go_code
from tracer.binary.symbols import Symbol, SymbolTable
from tracer.capture.model.stacks import Frame, Language

# An address, and whether it is an interrupted instruction and not a return address.
CodeAddress = tuple[int, bool]
# The worker imports from where this process does, and never from the current folder.
_WORKER = (
    "import sys; sys.path[:] = sys.argv[1:]; from tracer.binary import names_worker as w; w.main()"
)


class ModuleNames:
    """Everything that can name the addresses of one file."""

    def __init__(
        self, elf: ElfFile, module: str, roots: Sequence[str] = ("/",), folder: str | None = None
    ) -> None:
        self.elf = elf
        self.module = module
        self.folder = folder
        self._roots = roots
        # Set if reading its debug information crashed or took too long.
        self.is_damaged = False

    @functools.cached_property
    def dwarf(self) -> ElfFile | None:
        return next((file for file in self._files if has_dwarf(file)), None)

    @functools.cached_property
    def tables(self) -> list[SymbolTable]:
        return [table for table in (self.elf.exports, *(f.symbols for f in self._files)) if table]

    @functools.cached_property
    def go(self) -> GoCode | None:
        return find_go_code(self.elf)

    def covering(self, address: int) -> Symbol | None:
        return next(filter(None, (table.covering(address) for table in self.tables)), None)

    def next_start(self, address: int) -> int:
        """Returns where the first symbol after this address begins."""
        return min((table.next_start(address) for table in self.tables), default=2**64)

    @functools.cached_property
    def _files(self) -> list[ElfFile]:
        if has_dwarf(self.elf):
            return [self.elf]
        other = find_debug_file(self.elf, self._roots) or mini_debug_file(self.elf)
        return [self.elf, other] if other else [self.elf]


def name_addresses(
    wanted: Mapping[ModuleNames, Sequence[CodeAddress]],
) -> dict[ModuleNames, list[tuple[Frame, ...]]]:
    """Returns the frames of each address, innermost first: several where calls were inlined."""
    go = {
        names: [_go_frames(names, each) for each in addresses]
        for names, addresses in wanted.items()
    }
    native = _name_native(
        {
            names: [each for each, found in zip(addresses, go[names], strict=True) if not found]
            for names, addresses in wanted.items()
        }
    )
    return {
        names: [found or next(rest) for found in go[names]]
        for names in wanted
        for rest in [iter(native.get(names, ()))]
    }


def _name_native(
    wanted: Mapping[ModuleNames, Sequence[CodeAddress]],
) -> dict[ModuleNames, list[tuple[Frame, ...]]]:
    wanted = {names: addresses for names, addresses in wanted.items() if addresses}
    symbols: dict[ModuleNames, list[Symbol | None]] = {}
    jobs: dict[ModuleNames, dict[str, Any]] = {}
    for names, addresses in wanted.items():
        # The call is the instruction before a return address.
        calls = [address - 1 + exact for address, exact in addresses]
        symbols[names] = [names.covering(address) for address in calls]
        mangled = [each.name for each in symbols[names] if each and needs_demangling(each.name)]
        if names.dwarf:
            jobs[names] = {"symbols": mangled, "file": names.dwarf.fd, "addresses": calls}
        elif mangled:
            jobs[names] = {"symbols": mangled}
    results = dict(zip(jobs, _run_jobs(list(jobs.values())), strict=True))

    frames = {}
    for names, addresses in wanted.items():
        names.is_damaged |= names in jobs and results[names] is None
        result = results.get(names) or {"places": [], "readable": {}}
        places = result["places"] or [[]] * len(addresses)
        frames[names] = [
            _frames(names, *each, result["readable"])
            for each in zip(addresses, symbols[names], places, strict=True)
        ]
    return frames


def readable_names(symbols: Iterable[str]) -> dict[str, str]:
    names = {each: each for each in symbols}
    mangled = list(filter(needs_demangling, names))
    result = mangled and _run_jobs([{"symbols": mangled}])[0]
    return names | result["readable"] if result else names


def needs_demangling(symbol: str) -> bool:
    return symbol.startswith(("_Z", "_R")) or "." in symbol


def _go_frames(names: ModuleNames, code: CodeAddress) -> tuple[Frame, ...]:
    address, exact = code
    return tuple(
        Frame(
            function,
            names.module,
            address,
            file,
            line,
            inlined,
            build_id=names.elf.build_id,
            exact=exact,
            folder=names.folder,
            language=Language.GO,
        )
        for function, file, line, inlined in (
            names.go.places(address - 1 + exact) if names.go else ()
        )
    )


def _frames(
    names: ModuleNames,
    code: CodeAddress,
    symbol: Symbol | None,
    places: Sequence[Sequence[Any]],
    readable: Mapping[str, str],
) -> tuple[Frame, ...]:
    address, exact = code
    places = places or [(None, None, None, False)]
    frames = []
    for depth, (name, file, line, returns_memory) in enumerate(places, 1):
        inlined = depth < len(places)
        own_symbol = None if inlined else symbol
        name = own_symbol.name if own_symbol else name
        # With no name, the reader has to look it up, and needs an address within the call.
        is_within = exact or not (name or line)
        frames.append(
            Frame(
                readable.get(name, name),
                names.module,
                address - (is_within and not exact),
                file,
                line,
                inlined,
                symbol=name,
                function_offset=address - own_symbol.address if own_symbol else None,
                build_id=names.elf.build_id,
                exact=is_within,
                returns_memory=returns_memory,
                folder=names.folder,
            )
        )
    return tuple(frames)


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

"""The uprobes on one process's allocators."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracer.abi import const, struct
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.exit_sites import ExitFinder, ExitSite
from tracer.binary.probe_sites import choose_sites
from tracer.binary.symbols import Symbol
from tracer.binary.unwind_table import load_table
from tracer.errors import MemtraceError
from tracer.heap.allocators import Allocator
from tracer.heap.functions import Signature
from tracer.kernel.calibration import return_probes_pass_seccomp
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes
from tracer.target.process import Process, read_status
from tracer.target.x86_64 import register_offset

# The probes in one file, by the name of the program that they run.
_Plan = dict[str, list[Uprobe]]


@dataclass(frozen=True)
class Function:
    name: str
    allocator: str | None


class Probes:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        # The kernel knows an allocation function by its index here.
        self.functions: list[Function] = []
        self._plans: dict[object, _Plan] = {}

    def attach(self, process: Process, allocators: Sequence[Allocator]) -> list[int]:
        """Returns descriptors for `detach_uprobes`."""
        if allocators and _is_confined(process) and not return_probes_pass_seccomp(self._programs):
            raise MemtraceError(
                f"{process} has a seccomp filter, and on this kernel a return probe would kill it.",
                "Update the kernel (6.12.14, 6.13.3 and later are safe), or use `memtrace rss "
                "--stacks`.",
            )
        return self._attach(process, allocators, sweep=False)

    def sweep(self, process: Process, allocators: Sequence[Allocator]) -> list[int]:
        """When these close, the kernel takes the breakpoints out of the untraced children."""
        return self._attach(process, allocators, sweep=True)

    def _attach(
        self, process: Process, allocators: Sequence[Allocator], *, sweep: bool
    ) -> list[int]:
        by_file = defaultdict(list)
        for allocator in allocators:
            by_file[allocator.owner.elf].append(allocator)
        where = {"pid": process.pid, "tid": process.live_thread()}
        links: list[int] = []
        try:
            for elf, together in by_file.items():
                plan = self._plan(elf, together)
                if sweep:
                    plan = {
                        "on_hit": list(
                            {Uprobe(p.offset) for probes in plan.values() for p in probes}
                        )
                    }
                for name, probes in plan.items():
                    on_return = name == "on_return"
                    links += attach_uprobes(
                        self._programs, name, elf.fd, probes, on_return=on_return, **where
                    )
        except (OSError, MalformedElf) as error:
            detach_uprobes(links)
            if process.has_exited or isinstance(error, ProcessLookupError):
                raise ProcessLookupError(process.pid) from None
            raise MemtraceError(
                f"Cannot probe the allocator of {process} in {elf.path}: {error}.",
                "Run `sudo memtrace doctor` to see whether this host can be traced.",
            ) from None
        return links

    def _plan(self, elf: ElfFile, allocators: Sequence[Allocator]) -> _Plan:
        # Aliases share an address, and one probe, under the first of their names.
        functions: dict[int, tuple[Symbol, Signature, str | None]] = {}
        for allocator in allocators:
            for symbol, signature in allocator.functions.items():
                functions.setdefault(symbol.address, (symbol, signature, allocator.name))
        status = os.fstat(elf.fd)
        key = (status.st_dev, status.st_ino, status.st_ctime_ns, *functions.values())
        if key not in self._plans:
            self._plans[key] = self._place(elf, list(functions.values()))
        return self._plans[key]

    def _place(
        self, elf: ElfFile, functions: Sequence[tuple[Symbol, Signature, str | None]]
    ) -> _Plan:
        finder = ExitFinder(elf, load_table(elf))
        # An operator delete that only jumps to free needs no trap of its own.
        frees = {symbol.address: how for symbol, how, _ in functions if not how.returns}
        functions = [
            (symbol, how, allocator)
            for symbol, how, allocator in functions
            if how.returns or frees.get(finder.forwards_to(symbol.address) or 0) != how
        ]
        sites = choose_sites(
            elf, [(symbol, how.arguments, how.returns) for symbol, how, _ in functions]
        )
        plan: _Plan = defaultdict(list)
        for (symbol, how, allocator), site in zip(functions, sites, strict=True):
            registers = (
                const.NO_REGISTER if position is None else register_offset(site.registers[position])
                for position in (how.block, how.size, how.count, how.result)
            )
            flags = (
                const.SITE_STEPPED * (not site.is_emulated) | const.SITE_HAS_EXITS * how.may_throw
            )
            cookie = struct.probe_site(
                self._number(Function(symbol.name, allocator)), how.shape, flags, *registers
            )
            probe = _probe(elf, site.address, cookie)
            plan["on_free_chain" if how.frees_chain else "on_call"].append(probe)
            if how.returns and not how.may_throw:
                plan["on_return"].append(probe)

        if throwing := [symbol for symbol, how, _ in functions if how.may_throw]:
            occupied = {site.address for site in sites}
            exits = {site for symbol in throwing for site in finder.exits(symbol.address, occupied)}
            plan["on_function_exit"] += (_exit_probe(elf, site) for site in exits)
        return {name: probes for name, probes in plan.items() if probes}

    def _number(self, function: Function) -> int:
        if function not in self.functions:
            self.functions.append(function)
        return self.functions.index(function)


def _probe(elf: ElfFile, address: int, cookie: Any) -> Uprobe:
    return Uprobe(elf.offset_of(address), int.from_bytes(bytes(cookie), "little"))


def _exit_probe(elf: ElfFile, site: ExitSite) -> Uprobe:
    flags = const.SITE_STEPPED * (not site.is_emulated)
    condition = const.ALWAYS if site.condition is None else site.condition
    return _probe(
        elf,
        site.address,
        struct.exit_site(flags, condition, register_offset(site.register), depth=site.depth),
    )


def _is_confined(process: Process) -> bool:
    for tid in process.threads():
        with contextlib.suppress(OSError):
            if read_status(process.folder / f"task/{tid}").get("Seccomp", "0") != "0":
                return True
    return False

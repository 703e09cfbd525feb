"""The uprobes on one process's allocators."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracer.abi import const, struct
from tracer.allocators.functions import Signature
from tracer.allocators.search import Allocator
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.binary.exit_sites import ExitFinder, ExitSite
from tracer.binary.probe_sites import ARGUMENT_REGISTERS, choose_sites
from tracer.binary.symbols import Symbol
from tracer.binary.unwind_table import load_table
from tracer.errors import MemtraceError
from tracer.fast.gate import Gate
from tracer.kernel.calibration import return_probes_pass_seccomp
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes, outlast_thread
from tracer.target.process import Process, is_confined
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
        if allocators and is_confined(process) and not return_probes_pass_seccomp(self._programs):
            raise MemtraceError(
                f"{process} has a seccomp filter, and on this kernel a return probe would kill it.",
                "Update the kernel (6.12.14, 6.13.3 and later are safe), or use `memtrace rss "
                "--stacks`.",
            )
        return self._link(process, self._plans_for(allocators))

    def attach_gate(self, process: Process, gate: Gate, allocator: str | None) -> list[int]:
        """The gate's marks look to the BPF code like functions with exit probes, and like frees."""
        calls, exits, none = [], [], const.NO_REGISTER
        for index, (how, names) in enumerate(gate.functions.values()):
            number, labels = self._number(Function(names[0], allocator)), gate.code.labels
            if how.block is not None:
                block = register_offset(ARGUMENT_REGISTERS[how.block])
                calls.append(
                    _cookie(
                        labels[f"freed_{index}"],
                        struct.probe_site(number, 0, 0, block, none, none, none),
                    )
                )
            if how.returns:
                site = struct.probe_site(
                    number, 0, const.SITE_HAS_EXITS, none, register_offset("r8"), none, none
                )
                calls.append(_cookie(labels[f"called_{index}"], site))
                exits.append(
                    _cookie(
                        labels[f"returned_{index}"],
                        struct.exit_site(0, const.ALWAYS, register_offset("rax")),
                    )
                )
        return self._link(process, [(gate.file, {"on_call": calls, "on_function_exit": exits})])

    def sweep(self, process: Process, allocators: Sequence[Allocator]) -> list[int]:
        """When these close, the kernel takes the breakpoints out of the untraced children."""
        plans = [
            (
                file,
                {
                    "on_hit": list(
                        {Uprobe(each.offset) for probes in plan.values() for each in probes}
                    )
                },
            )
            for file, plan in self._plans_for(allocators)
        ]
        return self._link(process, plans)

    def outlast_thread(self, process: Process) -> bool:
        return outlast_thread(self._programs, pid=process.pid, tid=process.live_thread())

    def _plans_for(self, allocators: Sequence[Allocator]) -> list[tuple[int, _Plan]]:
        by_file = defaultdict(list)
        for allocator in allocators:
            by_file[allocator.owner.elf].append(allocator)
        try:
            return [(elf.fd, self._plan(elf, together)) for elf, together in by_file.items()]
        except MalformedElf as error:
            raise MemtraceError(
                f"The allocator's file is damaged: {error}.", "Use `memtrace rss --stacks`."
            ) from None

    def _link(self, process: Process, plans: Sequence[tuple[int, _Plan]]) -> list[int]:
        where = {"pid": process.pid, "tid": process.live_thread()}
        links: list[int] = []
        try:
            for file, plan in plans:
                for name, probes in plan.items():
                    on_return = name == "on_return"
                    links += attach_uprobes(
                        self._programs, name, file, probes, on_return=on_return, **where
                    )
        except OSError as error:
            detach_uprobes(links)
            if process.has_exited or isinstance(error, ProcessLookupError):
                raise ProcessLookupError(process.pid) from None
            raise MemtraceError(
                f"The kernel refused a probe on the allocator of {process}: {error.strerror}.",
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


def _cookie(offset: int, cookie: Any) -> Uprobe:
    return Uprobe(offset, int.from_bytes(bytes(cookie), "little"))


def _probe(elf: ElfFile, address: int, cookie: Any) -> Uprobe:
    return _cookie(elf.offset_of(address), cookie)


def _exit_probe(elf: ElfFile, site: ExitSite) -> Uprobe:
    flags = const.SITE_STEPPED * (not site.is_emulated)
    condition = const.ALWAYS if site.condition is None else site.condition
    return _probe(
        elf,
        site.address,
        struct.exit_site(flags, condition, register_offset(site.register), depth=site.depth),
    )

"""The uprobes on one process's allocators."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.abi import const, struct
from tracer.arch.code import (
    CALLED_SITE,
    FREED_SITE,
    RETURNED_SITE,
    ExitSite,
    ProbeSite,
    choose_sites,
)
from tracer.arch.cpu import register_offset
from tracer.binary.elf import MalformedElf
from tracer.binary.symbols import Symbol
from tracer.errors import MemtraceError, is_out_of_descriptors
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes, outlast_thread
from tracer.memory.allocators.exits import Exits
from tracer.memory.allocators.functions import Signature
from tracer.memory.allocators.search import GLIBC, Allocator
from tracer.memory.gate.gate import Gate
from tracer.process.image.image import LoadedObject
from tracer.process.proc.process import Process

_MAX_KEPT_PLANS = 64
_ENTRY, _EXIT, _CHAIN = "on_call", "on_function_exit", "on_free_chain"
_FLAGS_SHIFT = 8 * struct.probe_site.flags.offset


@dataclass(frozen=True)
class Function:
    """A function that is probed, with the allocator that it belongs to."""

    name: str
    allocator: str | None


@dataclass(frozen=True, eq=False)
class Plan:
    """The uprobes that one process needs, by file and by BPF program."""

    # By the descriptor of their file, and the name of the program that they run.
    probes: Mapping[tuple[int, str], Sequence[Uprobe]]
    # These keep the descriptors open.
    objects: Sequence[LoadedObject] = ()


NO_PLAN = Plan({})


class Probes:
    """Plans uprobes for a process, and attaches them."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        # The kernel knows an allocation function by its index here.
        self.functions: list[Function] = []
        self._plans: dict[object, Plan] = {}

    def plan(
        self, process: Process, objects: Sequence[LoadedObject], allocators: Sequence[Allocator]
    ) -> Plan:
        """Programs that have the same allocators share a plan, unless a call leaves their files."""
        key = tuple((each.owner.elf.identity, *each.functions.items()) for each in allocators)
        if key in self._plans:
            return self._plans[key]
        try:
            plan, is_shared = self._place(process, objects, allocators)
        except MalformedElf as error:
            raise MemtraceError(
                f"The allocator's file is damaged: {error}.", "Use `memtrace rss --stacks`."
            ) from None
        if is_shared and len(self._plans) < _MAX_KEPT_PLANS:
            self._plans[key] = plan
        return plan

    def gate_plan(self, gate: Gate, allocator: str | None) -> Plan:
        """The gate's marks look to the BPF code like whole functions, and like frees."""
        calls, exits, labels = [], [], gate.code.labels
        for each in gate.entries:
            function = Function(each.names[0], allocator)
            if each.how.block is not None:
                cookie = self._entry_cookie(function, Signature(block=each.how.block), FREED_SITE)
                calls.append(Uprobe(labels[f"freed_{each.label}"], cookie))
            if each.how.returns:
                cookie = self._entry_cookie(function, Signature(size=0), CALLED_SITE)
                calls.append(Uprobe(labels[f"called_{each.label}"], cookie))
                exits.append(Uprobe(labels[f"returned_{each.label}"], _exit_cookie(RETURNED_SITE)))
        return Plan({(gate.file, _ENTRY): calls, (gate.file, _EXIT): exits})

    def attach(self, process: Process, plan: Plan, probe_set: int) -> list[int]:
        """Returns descriptors for `detach_uprobes`."""
        mark = probe_set << const.SITE_SET_SHIFT << _FLAGS_SHIFT
        return self._link(
            process,
            {
                (file, name): [Uprobe(p.offset, p.cookie | mark * (name != _EXIT)) for p in probes]
                for (file, name), probes in plan.probes.items()
            },
        )

    def sweep(self, process: Process, plan: Plan) -> list[int]:
        """When these close, the kernel takes the breakpoints out of the untraced children."""
        idle: dict[tuple[int, str], set[Uprobe]] = defaultdict(set)
        for (file, _), probes in plan.probes.items():
            idle[file, "on_hit"].update(Uprobe(each.offset) for each in probes)
        return self._link(process, idle)

    def outlast_thread(self, process: Process) -> bool:
        return outlast_thread(self._programs, pid=process.pid, tid=process.live_thread())

    def _link(
        self, process: Process, probes: Mapping[tuple[int, str], Collection[Uprobe]]
    ) -> list[int]:
        where = {"pid": process.pid, "tid": process.live_thread()}
        links: list[int] = []
        try:
            for (file, name), each in probes.items():
                links += attach_uprobes(self._programs, name, file, list(each), **where)
        except OSError as error:
            detach_uprobes(links)
            if process.has_exited or isinstance(error, ProcessLookupError):
                raise ProcessLookupError(process.pid) from None
            if is_out_of_descriptors(error):
                raise
            raise MemtraceError(
                f"The kernel refused a probe on the allocator of {process}: {error.strerror}.",
                "Run `sudo memtrace doctor` to see whether this host can be traced.",
            ) from None
        return links

    def _place(
        self, process: Process, objects: Sequence[LoadedObject], allocators: Sequence[Allocator]
    ) -> tuple[Plan, bool]:
        """Returns a plan, and whether it is right for any process with these allocators."""
        exits = Exits(process, objects)
        probes: dict[tuple[int, str], list[Uprobe]] = defaultdict(list)
        occupied: dict[LoadedObject, Collection[int]] = {}
        functions = _distinct_functions(allocators, exits)
        for owner, own in functions.items():
            sites = choose_sites(owner.elf, [(s, how.arguments, how.returns) for s, how, _ in own])
            occupied[owner] = {site.address for site in sites}
            for (symbol, how, allocator), site in zip(own, sites, strict=True):
                cookie = self._entry_cookie(Function(symbol.name, allocator), how, site)
                probes[owner.elf.fd, _CHAIN if how.frees_chain else _ENTRY].append(
                    Uprobe(owner.elf.offset_of(site.address), cookie)
                )
        for owner, own in functions.items():
            for symbol, how, _ in own:
                if how.returns:
                    exits.add(owner, symbol, how, occupied)
        for owner, found in exits.sites.items():
            probes[owner.elf.fd, _EXIT] = [
                Uprobe(owner.elf.offset_of(site.address), _exit_cookie(site)) for site in found
            ]
        plan = Plan(probes, [*functions, *exits.sites])
        return plan, exits.sites.keys() <= functions.keys()

    def _entry_cookie(self, function: Function, how: Signature, site: ProbeSite) -> int:
        if function not in self.functions:
            self.functions.append(function)
        block, size, count, result = (
            const.NO_REGISTER if position is None else register_offset(site.registers[position])
            for position in (how.block, how.size, how.count, how.result)
        )
        registers = block, size, count, const.COPIES_STRING if how.copies_string else result
        flags = const.SITE_STEPPED * (not site.is_emulated) | const.SITE_MAY_THROW * how.may_throw
        flags |= const.SITE_FREES_TWICE * (function.allocator == GLIBC)
        return _word(
            struct.probe_site(self.functions.index(function), how.shape, flags, *registers)
        )


def _distinct_functions(
    allocators: Sequence[Allocator], exits: Exits
) -> dict[LoadedObject, list[tuple[Symbol, Signature, str | None]]]:
    # Aliases share an address, and one probe, under the first of their names.
    found: dict[LoadedObject, dict[int, tuple[Symbol, Signature, str | None]]] = defaultdict(dict)
    for allocator in allocators:
        for symbol, how in allocator.functions.items():
            found[allocator.owner].setdefault(symbol.address, (symbol, how, allocator.name))

    def only_forwards(owner: LoadedObject, symbol: Symbol, how: Signature) -> bool:
        """An operator delete that only jumps to free needs no trap of its own."""
        target = found[owner].get(exits.flow(owner).forwards_to(symbol.address) or 0)
        return bool(target and target[1] == how and not how.returns)

    return {
        owner: [each for each in own.values() if not only_forwards(owner, *each[:2])]
        for owner, own in found.items()
    }


def _exit_cookie(site: ExitSite) -> int:
    flags = (
        const.SITE_STEPPED * (not site.is_emulated)
        | const.EXIT_LOADS_RESULT * site.result.is_loaded
        | const.EXIT_ESCAPES * site.escapes
    )
    condition = const.ALWAYS if site.condition is None else site.condition
    result, frame = (
        register_offset(each.register) if each.register else const.NO_REGISTER
        for each in (site.result, site.frame)
    )
    addends = site.result.addend, site.frame.addend
    return _word(struct.exit_site(flags, condition, result, frame, *addends))


def _word(cookie: Any) -> int:
    return int.from_bytes(bytes(cookie), "little")

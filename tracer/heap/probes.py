"""The uprobes on one process's allocators."""

from collections.abc import Sequence

from tracer.abi import const, struct
from tracer.binary.probe_sites import choose_sites
from tracer.errors import MemtraceError
from tracer.heap.allocators import Allocator
from tracer.kernel.calibration import return_probes_pass_seccomp
from tracer.kernel.programs import Programs
from tracer.kernel.uprobes import Uprobe, attach_uprobes, detach_uprobes
from tracer.target.process import Process, read_status
from tracer.target.x86_64 import register_offset


class FunctionNumbers:
    """The kernel knows an allocation function by a small number."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def number(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)


def attach_allocators(
    programs: Programs,
    process: Process,
    allocators: Sequence[Allocator],
    numbers: FunctionNumbers,
) -> list[int]:
    """Returns descriptors for `detach_uprobes`."""
    _require_safe_return_probes(programs, process)
    where = {"pid": process.pid, "tid": process.live_thread()}
    links: list[int] = []
    try:
        for allocator in allocators:
            calls, returns = _plan(allocator, numbers)
            file = allocator.owner.elf.fd
            links += attach_uprobes(programs, "on_call", file, calls, on_return=False, **where)
            if returns:
                links += attach_uprobes(
                    programs, "on_return", file, returns, on_return=True, **where
                )
    except OSError as error:
        detach_uprobes(links)
        if process.has_exited:
            raise ProcessLookupError(process.pid) from None
        raise MemtraceError(
            f"The kernel refused a probe on {allocator} of {process}: {error.strerror}.",
            "Run `sudo memtrace doctor` to see whether this host can be traced.",
        ) from None
    return links


def _plan(allocator: Allocator, numbers: FunctionNumbers) -> tuple[list[Uprobe], list[Uprobe]]:
    elf = allocator.owner.elf
    # Aliases share an address, and one probe.
    distinct = {symbol.address: symbol for symbol in reversed(allocator.functions)}.values()
    functions = {symbol: allocator.functions[symbol] for symbol in distinct}
    sites = choose_sites(
        elf, [(each, how.arguments, how.allocates) for each, how in functions.items()]
    )
    calls, returns = [], []
    for (symbol, signature), site in zip(functions.items(), sites, strict=True):
        registers = (
            const.NO_REGISTER if position is None else register_offset(site.registers[position])
            for position in (signature.block, signature.size, signature.count, signature.result)
        )
        cookie = struct.probe_site(numbers.number(symbol.name), not site.is_emulated, *registers)
        calls.append(Uprobe(elf.offset_of(site.address), int.from_bytes(bytes(cookie), "little")))
        if signature.allocates:
            returns.append(calls[-1])
    return calls, returns


def _require_safe_return_probes(programs: Programs, process: Process) -> None:
    is_confined = any(_has_seccomp(process, tid) for tid in process.threads())
    if is_confined and not return_probes_pass_seccomp(programs):
        raise MemtraceError(
            f"{process} has a seccomp filter, and on this kernel a return probe would kill it.",
            "Update the kernel (6.12.14, 6.13.3 and later are safe).",
        )


def _has_seccomp(process: Process, tid: int) -> bool:
    try:
        return read_status(process.folder / f"task/{tid}").get("Seccomp", "0") != "0"
    except OSError:
        return False

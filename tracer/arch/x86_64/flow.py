"""The paths through an x86-64 function, from its entry to each way out."""

import bisect
import functools
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from tracer.arch.x86_64.probe_sites import EMULATED, decoder
from tracer.binary import eh_frame
from tracer.binary.elf import ElfFile, MalformedElf

_MAX_RUNS = 20_000
_MAX_RUN_BYTES, _WINDOW_BYTES = 2**16, 128
_MAX_FORWARDS, _MAX_CALL_DEPTH = 4, 2
_NEVER_RETURN = ("abort", "__cxa_throw", "_ZSt17__throw_bad_allocv", "__stack_chk_fail")
_DEAD_ENDS = ("ud2", "hlt", "int3")
_RIP_RELATIVE = re.compile(r"qword ptr \[rip ([+-]) (\w+)\]$")
# How compilers index the table of a switch, with and without position independence.
_TABLE_INDEX = re.compile(r"\*4\]|\[\w+\*8 \+ 0x")
# Each returns its first argument. The loader picks their code, so it cannot be followed.
_RETURN_FIRST_ARGUMENT = ("memset", "memcpy", "memmove")


class Instruction(NamedTuple):
    """A decoded instruction, with the address or the slot that it jumps through."""

    address: int
    end: int
    mnemonic: str
    operands: str

    @property
    def target(self) -> int | None:
        return int(self.operands, 0) if self.operands[:1].isdigit() else None

    @property
    def slot(self) -> int | None:
        """The address of the word that it reads, if that is fixed."""
        found = _RIP_RELATIVE.search(self.operands)
        return self.end + int(found[1] + found[2], 0) if found else None


@dataclass(frozen=True)
class Jump:
    """One that the kernel emulates, with the condition code under which it leads to a run."""

    address: int
    condition: int | None = None


@dataclass(frozen=True)
class ExitPath:
    """A run of straight-line code that ends the function."""

    run: tuple[Instruction, ...]
    jump: Jump | None = None
    # Where the result is at the last instruction. None for a jump to code that is not known.
    result: str | None = "rax"
    # The function in another file that the last instruction jumps to.
    imported: str | None = None
    # Set if the run can be entered at a place that is not known.
    is_open: bool = False


class Flow:
    """The control flow of the functions in one file."""

    def __init__(self, elf: ElfFile, rule_at: Callable[[int], int]) -> None:
        """`rule_at` gives the unwind rule at an offset in the file."""
        self._elf = elf
        self._rule_at = rule_at
        self._runs: dict[int, tuple[Instruction, ...]] = {}

    def exit_paths(self, entry: int) -> tuple[set[ExitPath], set[int]]:
        """Follows tail calls within the file. Also returns the fixed words that the code reads."""
        found: set[ExitPath] = set()
        slots: set[int] = set()
        pending: list[tuple[int, Jump | None]] = [(entry, None)]
        expanded: set[int] = set()
        switches: list[range] = []
        while pending and len(expanded) < _MAX_RUNS:
            start, jump = pending.pop()
            if not (run := self._run(start)):
                continue
            last = run[-1]
            slots.update(filter(None, (each.slot for each in run if "[rip" in each.operands)))
            if last.mnemonic == "ret":
                found.add(ExitPath(run, jump))
            elif last.mnemonic == "jmp" and (callee := self._callee(last)) is not None:
                found.add(
                    ExitPath(run, jump, "rdi")
                    if callee in _RETURN_FIRST_ARGUMENT
                    else ExitPath(run, jump, None, callee)
                )
            elif last.mnemonic == "jmp" and last.target is None:
                if not any(_TABLE_INDEX.search(each.operands) for each in run):
                    found.add(ExitPath(run, jump, None))
                elif (extent := self._extent(last.address)) not in switches:
                    switches.append(extent)
                    pending += ((address, None) for address in self._run_starts(extent))
            elif last.address not in expanded:
                expanded.add(last.address)
                pending += self._successors(last)
        return {
            ExitPath(way.run, None, way.result, way.imported, is_open=True)
            if way.run[0].address == entry or any(way.run[-1].address in each for each in switches)
            else way
            for way in found
        }, slots

    def can_return_without(self, entry: int, callees: Set[str | int], depth: int = 0) -> bool:
        """Whether some path calls none of these functions, given by their names or addresses."""

        def passes(last: Instruction) -> bool:
            name = self._callee(last)
            if name in callees or last.target in callees or name in _NEVER_RETURN:
                return False
            is_followed = last.mnemonic == "call" and not name and depth < _MAX_CALL_DEPTH
            return not (is_followed and last.target) or self.can_return_without(
                last.target or 0, callees, depth + 1
            )

        pending = [entry]
        seen: set[int] = set()
        while pending and len(seen) < _MAX_RUNS:
            if not (run := self._run(pending.pop())) or (last := run[-1]).address in seen:
                continue
            seen.add(last.address)
            if last.mnemonic in ("call", "jmp") and not passes(last):
                continue
            is_far = last.mnemonic == "jmp" and (last.target is None or self._callee(last))
            if last.mnemonic == "ret" or is_far:
                return True
            pending += (address for address, _ in self._successors(last))
        return False

    def forwards_to(self, entry: int) -> int | None:
        """Where a function leads that does nothing but jump to another."""
        target = None
        for _ in range(_MAX_FORWARDS):
            if not (jump := self._lone_jump(target or entry)):
                break
            own = self._elf.exports.find(self._elf.imports.get(jump.slot or 0, "\0"))
            if not (onward := jump.target or (own and own.address)):
                break
            target = onward
        return target

    def is_function(self, address: int) -> bool:
        return address in (extent := self._extent(address)) and extent.start == address

    def _lone_jump(self, address: int) -> Instruction | None:
        run = [each for each in self._run(address) if each.mnemonic != "endbr64"]
        return run[0] if len(run) == 1 and run[0].mnemonic == "jmp" else None

    def _callee(self, jump: Instruction) -> str | None:
        """The name of the function that a jump leads to, if the code there is not followed."""
        if jump.target in self._copying_functions:
            return self._copying_functions[jump.target]
        stub = jump if jump.target is None else self._lone_jump(jump.target)
        if not stub or not stub.slot:
            return None
        resolver = self._elf.indirect_slots.get(stub.slot, 0)
        return self._elf.imports.get(stub.slot) or self._copying_functions.get(resolver)

    @functools.cached_property
    def _copying_functions(self) -> dict[int, str]:
        tables, pattern = (self._elf.exports, self._elf.symbols), "|".join(_RETURN_FIRST_ARGUMENT)
        return {each.address: each.name for table in tables for each in table.matching(pattern)}

    def _successors(self, last: Instruction) -> list[tuple[int, Jump | None]]:
        if last.mnemonic == "call":
            # What follows a call that never returns is another function, with another rule.
            here = self._elf.offset_of(last.address)
            rules = {self._rule_at(at) for at in (here, here + last.end - last.address)}
            return [(last.end, None)] if len(rules) == 1 else []
        if (target := last.target) is None:
            return []
        code = self._elf.read_at(last.address, last.end - last.address)
        if not EMULATED.fullmatch(code):
            return [(target, None), *[(last.end, None)] * (last.mnemonic != "jmp")]
        if last.mnemonic == "jmp":
            return [(target, Jump(last.address))]
        condition = code[code[0] == 0x0F] & 15
        return [
            (target, Jump(last.address, condition)),
            (last.end, Jump(last.address, condition ^ 1)),
        ]

    def _run(self, start: int) -> tuple[Instruction, ...]:
        """Returns the instructions up to and including the next that may go elsewhere.

        There are none at a dead end.
        """
        if start not in self._runs:
            run, self._runs[start] = [], ()
            for each in self._instructions(range(start, start + _MAX_RUN_BYTES)):
                run.append(each)
                if each.mnemonic in _DEAD_ENDS:
                    break
                if _branches(each):
                    self._runs[start] = tuple(run)
                    break
        return self._runs[start]

    def _run_starts(self, extent: range) -> list[int]:
        ends = (
            each.end
            for each in self._instructions(extent)
            if _branches(each) or each.mnemonic in _DEAD_ENDS
        )
        return [address for address in ends if address in extent]

    def _instructions(self, extent: range) -> Iterator[Instruction]:
        address = extent.start
        while address in extent:
            try:
                code, first = self._elf.read_at(address, _WINDOW_BYTES), address
            except MalformedElf:
                return
            for at, size, mnemonic, operands in decoder().disasm_lite(code, first):
                if at not in extent:
                    return
                address = at + size
                # A prefix such as `notrack`, `bnd` or `repz` changes nothing here.
                yield Instruction(at, address, mnemonic.split()[-1], operands)
            if address == first:
                return

    def _extent(self, address: int) -> range:
        """The function around an address, or nothing if neither a symbol nor .eh_frame tells."""
        at = bisect.bisect(self._functions, address, key=lambda each: each.start)
        if at and address in self._functions[at - 1]:
            return self._functions[at - 1]
        symbol = self._elf.symbols.covering(address) or self._elf.exports.covering(address)
        return range(symbol.address, symbol.address + symbol.size) if symbol else range(0)

    @functools.cached_property
    def _functions(self) -> list[range]:
        records = eh_frame.functions(*eh_frame.find_eh_frame(self._elf))
        return sorted((range(at, at + size) for at, size, _, _ in records), key=lambda r: r.start)


def _branches(instruction: Instruction) -> bool:
    return instruction.mnemonic.startswith(("j", "loop", "call", "ret", "xbegin"))

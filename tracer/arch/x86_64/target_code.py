"""The code that runs in a target. hatch_build.py assembles it when the package is built."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tracer.arch.x86_64.exit_sites import ExitSite, Value
from tracer.arch.x86_64.probe_sites import ARGUMENT_REGISTERS, ProbeSite
from tracer.arch.x86_64.registers import Registers
from tracer.binary.elf import ElfFile
from tracer.errors import MemtraceError

# How the gate's marks look to the probes. At the first, a block is in its usual argument. At the
# second, r8 has the size, and the stack is as on entry to a function. At the third, rax has
# the block.
FREED_SITE = ProbeSite(0, True, dict(enumerate(ARGUMENT_REGISTERS)))
CALLED_SITE = ProbeSite(0, True, {0: "r8"})
RETURNED_SITE = ExitSite(0, Value("rax"), Value("rsp"), is_emulated=True)

_SAVED_BY_STUB = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "rip")


@dataclass(frozen=True)
class Code:
    """Position-independent machine code, with the value of each of its labels and constants."""

    content: bytes
    labels: dict[str, int]

    def with_words(self, words: Mapping[str, int]) -> Code:
        """Returns a copy that has these 64-bit values at these labels."""
        content = bytearray(self.content)
        for label, value in words.items():
            content[self.labels[label] : self.labels[label] + 8] = value.to_bytes(8, "little")
        return Code(bytes(content), self.labels)


@functools.cache
def load_code(name: str) -> Code:
    path = Path(__file__).with_name(f"{name}.o")
    if not path.exists():
        raise MemtraceError(
            f"{path} is missing.", "Install memtrace with pip, which builds that file."
        )
    elf = ElfFile.from_bytes(path.read_bytes(), path.name)
    labels = {each.name: each.address for each in elf.symbols.matching(r"[a-zA-Z]\w+")}
    return Code(elf.contents(".text"), labels)


def stub_that_resumes(stub: Code, registers: Registers) -> bytes:
    """Returns the stub, set to go on with these registers if nobody stops it at its end."""
    saved = {f"saved_{name}": getattr(registers, name) for name in _SAVED_BY_STUB}
    return stub.with_words(saved).content

"""Loading compiled programs into the kernel, and attaching them to tracepoints.

Everything loaded lives only as long as its descriptor, so nothing outlasts a killed memtrace.
"""

import contextlib
import ctypes
import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracer.errors import MemtraceError, is_out_of_descriptors
from tracer.kernel.bpf import Command, bpf
from tracer.kernel.compiler import compile_files
from tracer.kernel.maps import PROGRAM_ARRAY, Map
from tracer.kernel.uapi import (
    InfoRequest,
    Instruction,
    ProgramInfo,
    ProgramLoad,
    ProgramRun,
    RawTracepoint,
)

_LOAD_MAP_OPCODE, _PSEUDO_MAP_FD = 0x18, 1
_VERIFIER_LOG_BYTES = 2**24
# The programs in each array of tail calls. The unwinder's are in the order of `enum stage`.
_TAIL_CALLS = {"stages": ("walk_frames", "defer_walk", "walked"), "chains": ("free_chain",)}
# The kernel lends its memory-reading helpers only to programs that declare this.
_LICENSE = ctypes.create_string_buffer(b"GPL")


@dataclass(frozen=True)
class Hook:
    """A kind of place that a program runs in. Tail calls stay within one kind."""

    program_type: int
    attach_type: int = 0


PERF_UPROBE = Hook(2)
MULTI_UPROBE = Hook(2, 48)
PERF_SAMPLE = Hook(7)
TRACEPOINT = Hook(17)


class Programs:
    """The maps and programs that some files of bpf/ define."""

    def __init__(self, files: Sequence[str]) -> None:
        compiled = compile_files(files)
        self._specs: dict[str, dict[str, int]] = compiled["maps"]
        self._code: dict[str, str] = compiled["programs"]
        self._owned = contextlib.ExitStack()
        self._loaded: dict[tuple[str, Hook], int] = {}
        self._tail_calls: dict[tuple[str, Hook], Map] = {}
        self._links: list[int] = []
        self.maps: dict[str, Map] = {}
        for name, spec in sorted(self._specs.items(), key=lambda each: each[1]["type"]):
            if spec["type"] != PROGRAM_ARRAY:
                self.maps[name] = self.create_map(name)

    def close(self) -> None:
        self.detach()
        self._owned.close()

    def create_map(self, name: str, capacity: int | None = None) -> Map:
        """Creates another map like the one of that name. `more_X` is an array of maps like `X`."""
        spec = self._specs[name] | ({"capacity": capacity} if capacity else {})
        try:
            created = Map(name, spec, self.maps[name[5:]].fd if name.startswith("more_") else 0)
        except OSError as error:
            raise _refusal(f"create the map {name}", error) from None
        self._own(created.fd)
        return created

    def load(self, name: str, hook: Hook) -> int:
        """Returns the descriptor of the program, with every stage that it may call in place."""
        if (name, hook) not in self._loaded:
            code = self._link(name, hook)
            if (name, hook) not in self._loaded:
                self._loaded[name, hook] = self._own(_load(name, hook, code))
        return self._loaded[name, hook]

    def attach_tracepoint(self, tracepoint: str, name: str) -> None:
        text = ctypes.create_string_buffer(tracepoint.encode())
        request = RawTracepoint(ctypes.addressof(text), self.load(name, TRACEPOINT))
        try:
            self._links.append(bpf(Command.RAW_TRACEPOINT_OPEN, request))
        except FileNotFoundError:
            raise MemtraceError(
                f"This kernel has no {tracepoint} tracepoint.",
                "Boot a kernel built with CONFIG_TRACEPOINTS=y, as distributions' kernels are.",
            ) from None

    def detach(self) -> None:
        while self._links:
            os.close(self._links.pop())

    def run(self, name: str, *arguments: int) -> int:
        """Runs a program once, in this thread's context."""
        context = (ctypes.c_uint64 * 2)(*arguments)
        request = ProgramRun(
            self.load(name, TRACEPOINT),
            ctx_size_in=ctypes.sizeof(context),
            ctx_in=ctypes.addressof(context),
        )
        bpf(Command.PROG_TEST_RUN, request)
        return int(request.retval)

    def query(self, name: str, folder: Path, argument: int) -> int:
        """Runs a program that returns a fact about the task with that folder in /proc."""
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return self.run(name, descriptor, argument)
        finally:
            os.close(descriptor)

    def skipped_runs(self) -> int:
        """How often the kernel skipped a program because it was running on that CPU already."""
        total = 0
        for program in self._loaded.values():
            info = ProgramInfo()
            request = InfoRequest(program, ctypes.sizeof(info), ctypes.addressof(info))
            bpf(Command.OBJ_GET_INFO_BY_FD, request)
            total += info.recursion_misses
        return total

    def _own(self, descriptor: int) -> int:
        self._owned.callback(os.close, descriptor)
        return descriptor

    def _tail_calls_of(self, array: str, hook: Hook) -> Map:
        if (array, hook) not in self._tail_calls:
            self._tail_calls[array, hook] = created = self.create_map(array)
            for index, name in enumerate(_TAIL_CALLS[array]):
                created.set(ctypes.c_uint32(index), ctypes.c_uint32(self.load(name, hook)))
        return self._tail_calls[array, hook]

    def _link(self, name: str, hook: Hook) -> bytearray:
        """Swaps the descriptors that the maps had in bcc's process for ours."""
        names = {spec["placeholder"]: name for name, spec in self._specs.items()}
        code = bytearray.fromhex(self._code[name])
        for at in range(0, len(code), 8):
            if code[at] == _LOAD_MAP_OPCODE and code[at + 1] >> 4 == _PSEUDO_MAP_FD:
                instruction = Instruction.from_buffer(code, at)
                used = names[instruction.imm]
                instruction.imm = (self.maps.get(used) or self._tail_calls_of(used, hook)).fd
        return code


def _load(name: str, hook: Hook, code: bytearray) -> int:
    instructions = (ctypes.c_char * len(code)).from_buffer(code)

    def attempt(log: Any = None) -> int:
        logging = (1, len(log), ctypes.addressof(log)) if log else (0, 0, 0)
        places = (ctypes.addressof(instructions), ctypes.addressof(_LICENSE))
        request = ProgramLoad(
            hook.program_type,
            len(code) // 8,
            *places,
            *logging,
            prog_name=f"mt_{name}".encode()[:15],
            expected_attach_type=hook.attach_type,
        )
        return bpf(Command.PROG_LOAD, request)

    while True:
        try:
            return attempt()
        except BlockingIOError:
            # The verifier gives up when a signal arrives.
            continue
        except OSError as error:
            log = ctypes.create_string_buffer(_VERIFIER_LOG_BYTES)
            with contextlib.suppress(OSError):
                os.close(attempt(log))
            detail = " ".join(log.value.decode(errors="replace").splitlines()[-3:-1])
            raise _refusal(f"load the program {name}", error, detail) from None


def _refusal(action: str, error: OSError, detail: str = "") -> Exception:
    if is_out_of_descriptors(error):
        return error
    remedy = {
        errno.EPERM: "A seccomp filter or a security module forbids BPF here. Run memtrace on "
        "the host, or in a container started with `--privileged`.",
        errno.ENOMEM: "Free about 250 MB, or raise the memory limit of memtrace's cgroup.",
    }.get(error.errno or 0, "memtrace needs Linux 5.15 or later. On such a kernel, report a bug.")
    return MemtraceError(f"The kernel refused to {action}: {detail or error.strerror}.", remedy)

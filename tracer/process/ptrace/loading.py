"""Runs a process from its exec until its libraries are mapped, and none has been initialised."""

import mmap

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.process.proc.loader import AT_BASE
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process
from tracer.process.ptrace.tracee import Tracee

_MAX_STOPS = 100_000


class LoaderProgress:
    """It is done when the loader makes relocated data read-only.

    glibc's loader does its own last, and musl's never does its own. A breakpoint would find the
    place too, but would kill the process if the supervisor died first.
    """

    def __init__(self, process: Process) -> None:
        self._code = self._awaited = range(0)
        self._stops = 0
        base, mappings = process.auxiliary_vector().get(AT_BASE), read_mappings(process)
        if loader := next((each for each in mappings if each.start == base), None):
            end = max(each.end for each in mappings if each.inode == loader.inode)
            is_glibc = loader.name.startswith("ld-") and "musl" not in loader.name
            self._code = range(loader.start, end)
            self._awaited = self._code if is_glibc else range(2**64)

    def is_done(self, tracee: Tracee) -> bool:
        """Whether the loader has mapped the libraries.

        It is asked at the exec's stop, and at each later one.
        """
        assert tracee.stop
        self._stops += 1
        if not self._code or not tracee.stop.is_system_call:
            return not self._code
        call = tracee.registers()
        address, _, protection, *_ = call.arguments
        protects = call.call_number == SYSTEM_CALLS["mprotect"] and protection == mmap.PROT_READ
        has_protected = protects and call.result == 0 and address in self._awaited
        # A call from outside the loader means that it is done, whatever it did.
        return has_protected or call.pc not in self._code or self._stops > _MAX_STOPS

"""What a signal would have done with no ptrace."""

import signal
from pathlib import Path

from tracer.process.proc.process import read_status
from tracer.process.ptrace.tracee import Tracee

_IGNORED_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_SI_KERNEL = 0x80


class Signals:
    """The first process of a PID namespace is spared the signals that it has no handler for.

    Under ptrace the kernel also spares it a fault, and no longer a SIGSTOP from inside.
    """

    def __init__(self, tracee: Tracee) -> None:
        self._tracee = tracee
        self.status = read_status(Path(f"/proc/{tracee.tid}"))
        self._is_init = self.status.get("NStgid", "").split()[-1:] == ["1"]

    @property
    def any_pending(self) -> bool:
        return bool((self._mask("SigPnd") | self._mask("ShdPnd")) & ~self._mask("SigBlk"))

    def ignores(self, number: int) -> bool:
        if number == signal.SIGSTOP:
            # A sender outside the namespace has no pid in it.
            return self._is_init and bool(self._tracee.signal_origin().si_pid)
        if self._has("SigCgt", number):
            return False
        return self._has("SigIgn", number) or number in _IGNORED_BY_DEFAULT or self._is_init

    def is_spared_fault(self, number: int) -> bool:
        is_fatal = number in _FAULTS and not self._has("SigCgt", number)
        return self._is_init and is_fatal and self._tracee.signal_origin().si_code > 0

    def _mask(self, name: str) -> int:
        return int(self.status[name], 16)

    def _has(self, name: str, number: int) -> bool:
        return bool(self._mask(name) >> number - 1 & 1)


def must_fault_untraced(tracee: Tracee) -> bool:
    """Whether the thread has to take this fault with no tracer.

    If so, it is set to run the instruction again.
    """
    number = tracee.stop.pending_signal if tracee.stop else 0
    if number not in _FAULTS or not Signals(tracee).is_spared_fault(number):
        return False
    if number == signal.SIGTRAP and tracee.signal_origin().si_code == _SI_KERNEL:
        registers = tracee.registers()
        registers.repeat_breakpoint()
        tracee.set_registers(registers)
    return True

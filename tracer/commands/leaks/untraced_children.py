"""A child inherits its parent's breakpoints, and pays for each trap although it is not traced.

A perf event's breakpoint leaves such a child at its first trap. A uprobe_multi link's does not.
"""

import contextlib
import time
from collections.abc import Container, Iterator

from tracer.errors import MemtraceError
from tracer.kernel.symbols import kernel_addresses
from tracer.process.proc.process import Process, Stat
from tracer.recording.channel import KernelChannel

# A child that has not exec'd by then is rid of the breakpoints.
_SWEEP_SECONDS = 0.3
_TRAP_NOTIFIER = "arch_uprobe_exception_notify"


class UntracedChildren:
    """Counts the traps in such children, and says when to clear their breakpoints."""

    def __init__(self, kernel: KernelChannel, traced: Container[int]) -> None:
        self._kernel = kernel
        self._traced = traced
        # By the child's pid: when to look at it, and its parent.
        self._forks: dict[int, tuple[float, int]] = {}
        self._counts_traps = False

    def add(self, child: int, parent: int) -> None:
        self._forks[child] = time.monotonic() + _SWEEP_SECONDS, parent

    def count_traps(self) -> None:
        """Starts to count the traps towards their parents' cost. It adds a little to each trap."""
        if not self._counts_traps:
            self._counts_traps = True
            notifier = kernel_addresses([_TRAP_NOTIFIER]).get(_TRAP_NOTIFIER, 0)
            self._kernel.configure(trap_notifier=notifier)
            with contextlib.suppress(MemtraceError):
                self._kernel.programs.attach_tracepoint("notifier_run", "on_notifier")

    def parents_to_sweep(self) -> Iterator[int]:
        now = time.monotonic()
        due = {child: parent for child, (time_, parent) in self._forks.items() if time_ <= now}
        for child in due:
            del self._forks[child]
        yield from {parent for child, parent in due.items() if self._pays(child)}

    def _pays(self, child: int) -> bool:
        with contextlib.suppress(OSError):
            stat = Stat.read(Process(child).folder)
            return child not in self._traced and not (stat.has_execed or stat.is_dead)
        return False

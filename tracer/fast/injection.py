"""Has one thread of the target map the gate: one pause, and no harm if memtrace dies during it."""

import contextlib
import mmap
import time
from collections.abc import Sequence

from tracer.errors import MemtraceError
from tracer.fast.assembler import Code, assemble
from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.loader import LoadedObject
from tracer.target.pause import Pause, TooSlow, paused
from tracer.target.process import Process
from tracer.target.ptrace import Request, Tracee
from tracer.target.threads import current_wait, must_not_be_stopped
from tracer.target.x86_64 import Registers

USE_SAMPLE = "Use --sample 256k in place of --fast: it samples in the kernel, and writes nothing."

_SAVED = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "rip")
# What the kernel turns into another try of the same call, and into restart_syscall.
_RESTARTED, _RESTARTED_BY_BLOCK = (-512, -513, -514), -516
_SYSCALL_BYTES = 2
_PLACEHOLDER = 0x5A5A5A5A5A5A5A00
_STOP_SECONDS = 0.003
_ATTEMPTS = 50
# A thread is slow to stop in these, or has its time-out started again.
_AWKWARD_WAITS = ("vfork", "clone", "clone3", "epoll_wait", "epoll_pwait")


class Injector:
    def __init__(
        self, process: Process, objects: Sequence[LoadedObject], sizes: dict[str, int]
    ) -> None:
        self._process = process
        # Assembled ahead, with a mark for each register that is known only in the pause.
        self._marks = {name: _PLACEHOLDER + index for index, name in enumerate(_SAVED)}
        numbers = {
            f"SYS_{name}": SYSTEM_CALLS[name]
            for name in ("rt_sigprocmask", "mmap", "memfd_create", "close")
        }
        self._stub = assemble(
            "stub.s", sizes | numbers | {f"saved_{n}": v for n, v in self._marks.items()}
        )
        self._place = _spare_code_space(process, objects, self._stub)

    def inject(self) -> float:
        """Returns how long the thread was paused."""
        for _ in range(_ATTEMPTS):
            pause = Pause(_STOP_SECONDS)
            try:
                with contextlib.suppress(TooSlow), paused(self._pick_thread(), pause):
                    if pause.threads and not self.inject_held(pause.threads[0]):
                        continue
            except PermissionError:
                raise MemtraceError(
                    f"A debugger has {self._process}, so no gate can be mapped.", USE_SAMPLE
                ) from None
            if pause.threads:
                return pause.seconds
            time.sleep(_STOP_SECONDS)
        raise MemtraceError(
            f"No thread of {self._process} could be paused safely to map the gate: each is in disk "
            "I/O, or in the middle of sending or receiving.",
            USE_SAMPLE,
        )

    def inject_held(self, tracee: Tracee) -> bool:
        """Returns False, with the thread as it was, if a signal has to be delivered first."""
        if not tracee.stop or tracee.stop.pending_signal or tracee.stop.is_job_control:
            return False
        original, hidden = (
            tracee.registers(),
            self._process.read(self._place, len(self._stub.content)),
        )
        self._process.write(self._place, self._stub_for(original))
        start = Registers.from_buffer_copy(original)
        start.rip, start.orig_rax = self._place, 2**64 - 1
        tracee.set_registers(start)
        while True:
            tracee.resume(Request.SYSCALL)
            stop, now = tracee.next_stop(), tracee.registers()
            has_started = now.rip != self._place
            # On entry to a call, the kernel has put -ENOSYS where its result will be.
            is_done = (
                stop.is_system_call
                and now.rip == self._place + self._stub.labels["done"]
                and now.rax == 0
            )
            if is_done or (not stop.is_system_call and not has_started):
                # Letting go makes the kernel look for signals, and restart the interrupted call.
                tracee.set_registers(original)
                self._process.write(self._place, hidden)
                return is_done

    def _stub_for(self, registers: Registers) -> bytes:
        saved = {name: getattr(registers, name) for name in _SAVED}
        result = registers.rax - 2**64
        if registers.orig_rax < 2**63 and result in (*_RESTARTED, _RESTARTED_BY_BLOCK):
            again = registers.orig_rax if result in _RESTARTED else SYSTEM_CALLS["restart_syscall"]
            saved |= {"rax": again, "rip": registers.rip - _SYSCALL_BYTES}
        content = bytearray(self._stub.content)
        for name, mark in self._marks.items():
            at = self._stub.content.index(mark.to_bytes(8, "little"))
            content[at : at + 8] = saved[name].to_bytes(8, "little")
        return bytes(content)

    def _pick_thread(self) -> list[int]:
        """At most one. One that is idle in a system call loses nothing by the pause."""
        usable = []
        for tid in self._process.live_threads():
            with contextlib.suppress(OSError):
                if not must_not_be_stopped(tid):
                    if (wait := current_wait(tid)) and wait.name not in _AWKWARD_WAITS:
                        return [tid]
                    usable.append(tid)
        return usable[:1]


def _spare_code_space(process: Process, objects: Sequence[LoadedObject], stub: Code) -> int:
    """The padding after a file's code, up to the end of its last page, is never run."""
    # The program and the C library are never unloaded.
    lasting = [
        each
        for each in objects
        if each is objects[0] or each.mapping.name.startswith(("libc.", "ld-"))
    ]
    for each in reversed(lasting):
        for load in (segment for segment in each.elf.segments if segment.is_code):
            end = each.bias + load.address + load.memory_size
            if len(stub.content) <= -end % mmap.PAGESIZE:
                return end
    raise MemtraceError(
        f"{process} has no spare room in its code for mapping the gate.", USE_SAMPLE
    )

"""Has one thread of the target map the gate: one pause, and no harm if memtrace dies during it."""

import contextlib
import mmap
import os
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tracer.errors import MemtraceError
from tracer.fast.assembler import Code, assemble
from tracer.libc import memfd_create
from tracer.supervisor.blocking_calls import is_mid_transfer
from tracer.supervisor.client import Supervisor
from tracer.supervisor.holds import Hold
from tracer.supervisor.repair import RESTARTED, RESTARTED_BY_BLOCK, result_in
from tracer.supervisor.session import TooSlow
from tracer.target.address_space import AddressSpace, NotReady
from tracer.target.call_numbers import SYSTEM_CALLS
from tracer.target.loader import LoadedObject
from tracer.target.process import Process, Stat
from tracer.target.ptrace import Request, Tracee
from tracer.target.threads import current_wait
from tracer.target.x86_64 import NO_CALL, SYSCALL_BYTES, Registers

USE_SAMPLE = "Use --sample 256k in place of --fast: it samples in the kernel, and writes nothing."

_SAVED = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "rip")
# The stub is assembled ahead, with a mark for each register that is known only in the pause.
_MARKS = {name: 0x5A5A5A5A5A5A5A00 + index for index, name in enumerate(_SAVED)}
_STOP_SECONDS = 0.005
_ATTEMPTS = 50
# The kernel itself restarts these, with the time that they had left.
_EASY_WAITS = ("futex", "nanosleep", "clock_nanosleep", "poll", "ppoll", "select", "pselect6")


@dataclass(frozen=True)
class Injection:
    """The part that runs in the supervisor."""

    stub: Code
    place: int
    gate: bytes

    def __call__(self, tracee: Tracee) -> bool:
        """Returns False, with the thread as it was, if a signal has to be delivered first."""
        if not tracee.stop or tracee.stop.pending_signal or tracee.stop.is_job_control:
            return False
        space, original = AddressSpace(Path(f"/proc/{tracee.tid}")), tracee.registers()
        hidden = space.read(self.place, len(self.stub.content))
        space.write(self.place, self._stub_for(original))
        start = Registers.from_buffer_copy(original)
        start.rip, start.orig_rax = self.place, NO_CALL
        tracee.set_registers(start)
        while True:
            tracee.resume(Request.SYSCALL)
            stop, now = tracee.next_stop(), tracee.registers()
            # On entry to a call, the kernel has put -ENOSYS where its result will be.
            has_succeeded = stop.is_system_call and result_in(now) >= 0
            if has_succeeded and now.orig_rax == SYSTEM_CALLS["memfd_create"]:
                with contextlib.suppress(OSError):
                    fill_new_memfd(Path(f"/proc/{tracee.tid}/fd/{now.rax}"), self.gate)
            is_done = has_succeeded and now.rip == self.place + self.stub.labels["done"]
            if is_done or (not stop.is_system_call and now.rip == self.place):
                tracee.set_registers(original)
                space.write(self.place, hidden)
                return is_done

    def _stub_for(self, registers: Registers) -> bytes:
        saved, result = {name: getattr(registers, name) for name in _SAVED}, result_in(registers)
        if registers.orig_rax != NO_CALL and result in (*RESTARTED, RESTARTED_BY_BLOCK):
            again = registers.orig_rax if result in RESTARTED else SYSTEM_CALLS["restart_syscall"]
            saved |= {"rax": again, "rip": registers.rip - SYSCALL_BYTES}
        content = bytearray(self.stub.content)
        for name, mark in _MARKS.items():
            at = self.stub.content.index(mark.to_bytes(8, "little"))
            content[at : at + 8] = saved[name].to_bytes(8, "little")
        return bytes(content)


def fill_new_memfd(link: Path, content: bytes) -> None:
    """Another thread can put any file under that number. So it is looked at before it is opened."""
    with contextlib.ExitStack() as descriptors:
        descriptors.callback(os.close, handle := os.open(link, os.O_PATH))
        descriptors.callback(os.close, sample := memfd_create("sample"))
        found, own = os.fstat(handle), Path(f"/proc/self/fd/{handle}")
        is_memfd = stat.S_ISREG(found.st_mode) and found.st_dev == os.fstat(sample).st_dev
        if is_memfd and not found.st_size and own.readlink().name.startswith("memfd:memtrace-gate"):
            own.write_bytes(content)


def prepare_injection(
    process: Process, objects: Sequence[LoadedObject], sizes: dict[str, int], gate: bytes
) -> Injection:
    calls = ("rt_sigprocmask", "mmap", "memfd_create", "close")
    numbers = {f"SYS_{name}": SYSTEM_CALLS[name] for name in calls}
    stub = assemble("stub.s", sizes | numbers | {f"saved_{n}": v for n, v in _MARKS.items()})
    return Injection(stub, _spare_code_space(process, objects, stub), gate)


def inject(
    injection: Injection,
    process: Process,
    space: AddressSpace,
    supervisor: Supervisor,
    hold: Hold | None,
) -> None:
    """`hold` is one that the process is in already."""

    def run(hold: Hold) -> bool:
        if not space.is_current:
            raise NotReady(process)
        return any(supervisor.run_on(hold, tid, injection) for tid in hold.tids)

    with contextlib.suppress(TooSlow):
        if hold and run(hold):
            return
    is_done = False
    try:
        for _ in range(_ATTEMPTS):
            if tids := _pick_thread(process):
                with (
                    contextlib.suppress(TooSlow),
                    supervisor.paused(process, tids, _STOP_SECONDS) as pause,
                ):
                    is_done = run(pause)
            if is_done:
                return
            time.sleep(_STOP_SECONDS)
    except PermissionError:
        raise MemtraceError(
            f"A debugger has {process}, so no gate can be mapped.", USE_SAMPLE
        ) from None
    finally:
        supervisor.let_go()
    raise MemtraceError(
        f"No thread of {process} could be paused safely to map the gate: each is in disk I/O, or "
        "in the middle of sending or receiving, or the host is too busy for a pause of 5 ms.",
        USE_SAMPLE,
    )


def _pick_thread(process: Process) -> list[int]:
    """At most one. One that is idle in a system call loses nothing by the pause."""
    usable = []
    for tid in process.threads():
        with contextlib.suppress(OSError):
            if Stat.read(process.folder / f"task/{tid}").state in "RS" and not is_mid_transfer(tid):
                if (wait := current_wait(tid)) and wait.name in _EASY_WAITS:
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

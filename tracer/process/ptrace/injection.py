"""Has a stopped thread run the stub that maps the gate.

No harm comes if memtrace dies meanwhile.
"""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from tracer.arch.code import Code, stub_that_resumes
from tracer.arch.cpu import SYSTEM_CALLS
from tracer.libc import memfd_create
from tracer.process.proc.address_space import AddressSpace
from tracer.process.ptrace.restart import as_resumed
from tracer.process.ptrace.tracee import Request, Tracee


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
        space.write(self.place, stub_that_resumes(self.stub, as_resumed(original)))
        start = original.copy()
        start.pc = self.place
        start.leave_call()
        tracee.set_registers(start)
        while True:
            tracee.resume(Request.SYSCALL)
            stop, now = tracee.next_stop(), tracee.registers()
            # On entry to a call, the kernel has put -ENOSYS where its result will be.
            has_succeeded = stop.is_system_call and now.result >= 0
            if has_succeeded and now.call_number == SYSTEM_CALLS["memfd_create"]:
                with contextlib.suppress(OSError):
                    fill_new_memfd(Path(f"/proc/{tracee.tid}/fd/{now.result}"), self.gate)
            is_done = has_succeeded and now.pc == self.place + self.stub.labels["done"]
            if is_done or (not stop.is_system_call and now.pc == self.place):
                tracee.set_registers(original)
                space.write(self.place, hidden)
                return is_done


def fill_new_memfd(link: Path, content: bytes) -> None:
    """Writes the content into a memfd that the target has just made.

    Another thread can put any file under that number. So it is looked at before it is opened.
    """
    with contextlib.ExitStack() as descriptors:
        descriptors.callback(os.close, handle := os.open(link, os.O_PATH))
        descriptors.callback(os.close, sample := memfd_create("sample"))
        found, own = os.fstat(handle), Path(f"/proc/self/fd/{handle}")
        is_memfd = stat.S_ISREG(found.st_mode) and found.st_dev == os.fstat(sample).st_dev
        if is_memfd and not found.st_size and own.readlink().name.startswith("memfd:memtrace-gate"):
            own.write_bytes(content)

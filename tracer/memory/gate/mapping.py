"""Picks a thread of the target, and a place for the stub, to map the gate in one pause."""

import contextlib
import mmap
import time
from collections.abc import Sequence

from tracer.arch.code import Code, load_code
from tracer.errors import MemtraceError
from tracer.process.image.image import LoadedObject
from tracer.process.proc.address_space import AddressSpace, NotReady
from tracer.process.proc.process import Process, Stat
from tracer.process.proc.threads import current_wait
from tracer.process.ptrace.blocking_calls import is_mid_transfer
from tracer.process.ptrace.holds import Hold
from tracer.process.ptrace.injection import Injection
from tracer.process.ptrace.session import TooSlow
from tracer.process.ptrace.supervisor import PtraceSupervisor

USE_SAMPLE = "Use --sample 256k in place of --fast: it samples in the kernel, and writes nothing."
_STOP_SECONDS = 0.005
_ATTEMPTS = 50
# The kernel itself restarts these, with the time that they had left.
_EASY_WAITS = ("futex", "nanosleep", "clock_nanosleep", "poll", "ppoll", "select", "pselect6")


def prepare_injection(process: Process, objects: Sequence[LoadedObject], gate: bytes) -> Injection:
    stub = load_code("stub")
    return Injection(stub, _spare_code_space(process, objects, stub), gate)


def inject(
    injection: Injection,
    process: Process,
    space: AddressSpace,
    supervisor: PtraceSupervisor,
    hold: Hold | None,
) -> None:
    """Maps the gate into the process, during `hold` if it is held already."""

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
    """Returns at most one thread to run the stub.

    One that is idle in a system call loses nothing by the pause.
    """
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

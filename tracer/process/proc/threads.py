"""What one thread is doing, as /proc shows it."""

from dataclasses import dataclass
from pathlib import Path

from tracer.arch.cpu import CALL_NAMES
from tracer.process.proc.process import Process, Stat, read_status, read_text


@dataclass(frozen=True)
class Wait:
    """The system call that a thread is asleep in."""

    number: int
    arguments: tuple[int, ...]
    sp: int

    @property
    def name(self) -> str:
        return CALL_NAMES.get(self.number, "")


@dataclass(frozen=True)
class Activity:
    """A thread's CPU time so far, and how often it has gone to sleep."""

    cpu_seconds: float
    # How often it gave up the CPU of its own accord.
    sleeps: int


def current_wait(tid: int) -> Wait | None:
    number, *words = read_text(Path(f"/proc/{tid}/syscall")).split()
    if len(words) < 8:
        return None
    return Wait(int(number), tuple(int(word, 16) for word in words[:6]), int(words[6], 16))


def activity(process: Process, tid: int) -> Activity:
    folder = process.folder / f"task/{tid}"
    sleeps = int(read_status(folder)["voluntary_ctxt_switches"])
    return Activity(Stat.read(folder).cpu_seconds, sleeps)

"""A traced process, and how it ended."""

from dataclasses import dataclass

from tracer.signals import signal_name


@dataclass(frozen=True)
class Ending:
    """How a process ended: with an exit status, or by the signal of that name."""

    status: int = 0
    signal: str | None = None
    is_oom_victim: bool = False

    @classmethod
    def of(cls, wait_status: int, *, is_oom_victim: bool = False) -> Ending:
        if is_oom_victim:
            return cls(signal="SIGKILL", is_oom_victim=True)
        number = wait_status & 0x7F
        return cls(signal=signal_name(number)) if number else cls(wait_status >> 8)


@dataclass(frozen=True)
class ProcessInfo:
    """A process as a report names it. Its `ending` is None while it runs."""

    pid: int
    name: str
    executable: str | None = None
    ending: Ending | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.pid})" if self.pid else self.name

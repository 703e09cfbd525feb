"""What the trace loop asks of each command."""

import abc
from collections.abc import Sequence

from tracer.capture.model.processes import Ending
from tracer.capture.model.run import Capture, Run
from tracer.process.proc.process import Process
from tracer.process.ptrace.launch import Launch
from tracer.session.progress import Progress


class Investigation(abc.ABC):
    """One run of a command: it takes targets, is polled, and gives a capture."""

    # Whether a process that starts later, under a name given with -n, is traced too.
    picks_up_restarts = False
    # Whether the targets' running children are handed to it with -f, and else are only counted.
    minds_children = False

    def __init__(self) -> None:
        # Descriptors that become readable when `poll` has work.
        self.ready_fds: Sequence[int] = ()
        self.progress = Progress()

    @abc.abstractmethod
    def add(self, process: Process) -> None:
        """Starts to trace a running process."""

    def add_launched(self, launch: Launch) -> None:
        """Starts to trace a command that has yet to exec. It must not run before `start`."""
        launch.execute_and_hold()
        self.add(launch.process)

    def is_descendant(self, process: Process) -> bool:
        """Whether it is traced already, as part of another target's family."""
        return False

    @abc.abstractmethod
    def start(self) -> str:
        """Begins to record. Returns what is being traced, in a few words."""

    @abc.abstractmethod
    def poll(self, elapsed: float) -> None:
        """Runs whenever there are events, and several times a second."""

    def needs_attention(self) -> bool:
        """Whether a target suffers while memtrace is suspended. It is asked in a fork."""
        return False

    def ending_of(self, process: Process) -> Ending | None:
        """How a target has ended, if it has and the investigation saw that."""
        return None

    def has_descendants(self) -> bool:
        """Whether there is still something to trace once the targets themselves have exited."""
        return False

    @abc.abstractmethod
    def status(self) -> str:
        """A few words for the live status line."""

    def has_news(self) -> bool:
        return False

    def news(self, run: Run) -> Capture:
        """The findings since the last call, to be printed at once."""
        raise NotImplementedError

    def skip_news(self) -> None:  # noqa: B027
        """Drops and counts the news that would pile up while nobody reads the output."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Ends the recording, before the last `capture`."""

    @abc.abstractmethod
    def capture(self, run: Run) -> Capture:
        """The findings so far."""

    def close(self) -> None:  # noqa: B027
        """Releases what it holds in the kernel."""

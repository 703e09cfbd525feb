"""What the investigations that record system calls share."""

from tracer.capture.model.processes import Ending
from tracer.process.proc.process import Process
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.session.investigation import Investigation

_POLL_SECONDS = 0.1


class SyscallInvestigation(Investigation):
    """An investigation whose evidence comes from a system call recorder."""

    def __init__(self, recorder: SyscallRecorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.ready_fds = [recorder.kernel.ready_fd]

    def add(self, process: Process) -> None:
        self._recorder.add(process)

    def is_descendant(self, process: Process) -> bool:
        return self._recorder.is_descendant(process)

    def start(self) -> str:
        self._recorder.start()
        return "the system calls"

    def poll(self, elapsed: float) -> None:
        self._recorder.kernel.dispatch(_POLL_SECONDS)

    def ending_of(self, process: Process) -> Ending | None:
        return self._recorder.kernel.ending_of(process.pid)

    def has_descendants(self) -> bool:
        return len(self._recorder.members()) > 0

    def stop(self) -> None:
        self._recorder.stop()

    def close(self) -> None:
        self._recorder.kernel.close()

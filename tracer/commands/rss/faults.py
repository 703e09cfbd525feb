"""`rss --stacks`: also traces page faults, to put growth on the code that first touched a page."""

import contextlib
from dataclasses import replace

from tracer.capture.model.processes import Ending
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Run
from tracer.commands.rss.investigation import RssInvestigation
from tracer.process.proc.process import Process
from tracer.process.ptrace.holds import Hold, HoldPolicy, Reason
from tracer.process.ptrace.launch import Launch
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.blocks.faults import FaultTracer


class FaultsInvestigation(RssInvestigation):
    """The `rss` command with --stacks."""

    def __init__(self) -> None:
        super().__init__()
        self._faults = FaultTracer()
        self._supervisor = PtraceSupervisor()
        self._first_hold: Hold | None = None
        self._launched: Process | None = None
        self.ready_fds = [self._faults.kernel.ready_fd, self._supervisor.ready_fd]

    def add(self, process: Process) -> None:
        self._faults.add(process, is_launched=process is self._launched)
        super().add(process)

    def add_launched(self, launch: Launch) -> None:
        self._first_hold = self._supervisor.start_command(launch, HoldPolicy(follows_forks=False))
        self._launched = launch.process
        self.add(launch.process)

    def start(self) -> str:
        super().start()
        self._faults.start()
        return "the page faults"

    def poll(self, elapsed: float) -> None:
        if self._first_hold:
            self._supervisor.release(self._first_hold)
            self._first_hold = None
        self._faults.kernel.dispatch()
        for hold in self._supervisor.holds():
            with contextlib.suppress(OSError):
                self._on_hold(hold)
            self._supervisor.release(hold)
        self._faults.poll()
        super().poll(elapsed)

    def ending_of(self, process: Process) -> Ending | None:
        return self._faults.kernel.ending_of(process.pid)

    def stop(self) -> None:
        self._supervisor.stop_supervising()
        self._supervisor.let_go()
        self._faults.kernel.set_recording(False)
        super().stop()

    def capture(self, run: Run) -> RssCapture:
        holders = self._faults.holders()
        notes = (*run.notes, *self._faults.notes())
        run = replace(run, dropped=self._faults.kernel.dropped(), notes=notes)
        return replace(self._capture(run, holders), has_stacks=True)

    def close(self) -> None:
        self._supervisor.close()
        self._faults.kernel.close()

    def _on_hold(self, hold: Hold) -> None:
        """Loads the unwind tables at an exec, so that no walk has to wait for them."""
        if hold.reason != Reason.EXEC:
            self.settle()
            self._faults.before_exit(hold.pid)
        elif self._launched:
            self._faults.stacks.modules.load_process(self._launched)

"""Reports every loop that the detector finds."""

from tracer.capture.model.children import Spin, SpinsCapture
from tracer.capture.model.run import Run
from tracer.recording.spins.detector import WATCH_FILES, SpinDetector
from tracer.recording.syscalls.recorder import SyscallRecorder
from tracer.session.recorded import SyscallInvestigation
from tracer.units import counted


class SpinsInvestigation(SyscallInvestigation):
    """The `spin` command."""

    def __init__(self, *, announce: bool, payloads: bool = False) -> None:
        super().__init__(SyscallRecorder(WATCH_FILES, follow=True, payloads=payloads))
        self._announce = announce
        self._detector = SpinDetector(self._recorder, self._on_spin)
        self._new: list[Spin] = []

    def start(self) -> str:
        super().start()
        return "the threads"

    def poll(self, elapsed: float) -> None:
        super().poll(elapsed)
        self._detector.poll(elapsed)

    def status(self) -> str:
        processes = counted(len(self._recorder.members()), "process", "processes")
        return f"{processes}  {counted(len(self._detector.spins), 'spin')}"

    def stop(self) -> None:
        self._detector.close()
        super().stop()

    def has_news(self) -> bool:
        return bool(self._new)

    def news(self, run: Run) -> SpinsCapture:
        new, self._new = self._new, []
        return SpinsCapture(run, tuple(new))

    def capture(self, run: Run) -> SpinsCapture:
        spins = tuple(self._detector.spins)
        spinning = {spin.pid for spin in spins}
        busy = tuple(each for pid, each in self._detector.busy.items() if pid not in spinning)
        return SpinsCapture(self._recorder.finished_run(run), spins, busy)

    def _on_spin(self, spin: Spin) -> None:
        if self._announce:
            self._new.append(spin)

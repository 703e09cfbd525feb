"""Reports every loop that the detector finds."""

from tracer.calls.recorder import Recording
from tracer.capture.children import Spin, SpinsCapture
from tracer.capture.run import Run
from tracer.spins.detector import WATCH_FILES, SpinDetector
from tracer.units import counted


class SpinsInvestigation(Recording):
    def __init__(self, *, announce: bool, payloads: bool = False) -> None:
        super().__init__(WATCH_FILES, follow=True, payloads=payloads)
        self._announce = announce
        self._detector = SpinDetector(self, self._on_spin)
        self._new: list[Spin] = []

    def start(self) -> str:
        super().start()
        return "the threads"

    def poll(self, elapsed: float) -> None:
        super().poll(elapsed)
        self._detector.poll(elapsed)

    def status(self) -> str:
        processes = counted(len(self.members()), "process", "processes")
        return f"{processes}  {counted(len(self._detector.spins), 'spin')}"

    def stop(self) -> None:
        self._detector.close()
        super().stop()

    def news(self, run: Run) -> SpinsCapture:
        new, self._new = self._new, []
        return SpinsCapture(run, tuple(new))

    def capture(self, run: Run) -> SpinsCapture:
        spins = tuple(self._detector.spins)
        spinning = {spin.pid for spin in spins}
        busy = tuple(name for pid, name in self._detector.busy.items() if pid not in spinning)
        return SpinsCapture(self.finished_run(run), spins, busy)

    def _on_spin(self, spin: Spin) -> None:
        self._new.append(spin)
        self.has_news = self._announce

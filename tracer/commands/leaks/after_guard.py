"""What a trace goes on with once the guard has taken the probes off: page faults."""

import contextlib
import time
from collections.abc import Iterable, Iterator

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Holder
from tracer.capture.model.run import Dropped
from tracer.errors import MemtraceError
from tracer.process.proc.process import Process, Stat
from tracer.recording.blocks.faults import FaultTracer

# What the walk of its stack adds to a page fault, and over how long that is judged.
_SECONDS_A_FAULT, _SPAN_SECONDS = 3e-6, 0.4


class FaultFallback:
    """Traces the page faults of the processes that have lost their probes, while that is cheap."""

    def __init__(self, max_overhead: float) -> None:
        self._max_overhead = max_overhead
        self._tracer: FaultTracer | None = None
        # For each process: when its faults were last counted, and how many it had had.
        self._counts: dict[Process, tuple[float, int]] = {}
        self._problem: str | None = None

    def poll(self, cut_off: Iterable[Process]) -> None:
        if self._problem:
            return
        try:
            for process in cut_off:
                with contextlib.suppress(OSError):
                    self._watch(process)
        except MemtraceError as error:
            self._problem = error.cause
        if self._tracer:
            self._tracer.poll()
            if self._problem:
                self.stop()

    def stop(self) -> None:
        if self._tracer:
            self._tracer.kernel.set_recording(False)
            self._tracer.kernel.programs.detach()

    def holders(self) -> list[Holder]:
        return self._tracer.holders() if self._tracer else []

    def dropped(self) -> Dropped:
        return self._tracer.kernel.dropped() if self._tracer else Dropped()

    def notes(self) -> Iterator[Caveat]:
        if self._problem:
            yield Caveat(CaveatKind.FAULTS_NOT_TRACED, name=self._problem)

    def close(self) -> None:
        if self._tracer:
            self._tracer.kernel.close()

    def _watch(self, process: Process) -> None:
        now, (then, before) = time.monotonic(), self._counts.get(process, (0, 0))
        if now < then + _SPAN_SECONDS or process.has_exited:
            return
        if not self._tracer:
            self._tracer = FaultTracer()
            self._tracer.start()
        if not then:
            self._tracer.add(process)
        count = Stat.read(process.folder).page_faults
        self._counts[process] = now, count
        if then and (count - before) * _SECONDS_A_FAULT / (now - then) > self._max_overhead / 2:
            self._problem = f"{process} has too many."

"""The block source of --fast: a gate in the process lets only sampled calls reach the probes."""

from collections.abc import Collection

from tracer.arrays import Span
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.memory.gate.gate import Gate
from tracer.memory.sources.probes import NO_PLAN, Plan, Probes
from tracer.memory.sources.source import BlockSource, Program
from tracer.process.ptrace.holds import Hold
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.channel import KernelChannel
from tracer.recording.notes import Notes


class GateSource(BlockSource):
    """Keeps a gate in one process, and maps a new one after each exec."""

    slows_children = False

    def __init__(
        self,
        kernel: KernelChannel,
        probes: Probes,
        supervisor: PtraceSupervisor,
        notes: Notes,
        rate: int,
    ) -> None:
        self._kernel = kernel
        self._probes = probes
        self._supervisor = supervisor
        self._notes = notes
        self._rate = rate
        self._gate: Gate | None = None
        self._missed_files: set[str] = set()

    def prepare(self, program: Program, hold: Hold | None) -> Plan:
        if not program.allocators:
            return NO_PLAN
        if not self._gate or not self._gate.is_mapped:
            self.close()
            self._gate = Gate(
                program.process,
                program.space,
                program.objects,
                program.allocators,
                rate=self._rate,
                programs=self._kernel.programs,
                supervisor=self._supervisor,
                hold=hold,
            )
        self._missed_files |= self._gate.left_out
        return self._probes.gate_plan(self._gate, program.allocators[0].name)

    def poll(self) -> None:
        if self._gate:
            self._gate.poll()
            self._missed_files |= self._gate.slots.unwritable
            for name in sorted(self._gate.slots.bypassing):
                self._notes.add(Caveat(CaveatKind.SAVED_POINTER, name=name))

    def close(self) -> None:
        gate, self._gate = self._gate, None
        if gate:
            gate.close()
            self._kernel.count_dropped(allocations=gate.overflows)
            for name in sorted(gate.slots.unwritable):
                self._notes.add(Caveat(CaveatKind.CALLS_NOT_RESTORED, name=name))

    @property
    def sees_every_free(self) -> bool:
        return False

    @property
    def complete_since(self) -> int:
        return self._gate.complete_since if self._gate else 0

    @property
    def missed_files(self) -> Collection[str]:
        return self._missed_files

    @property
    def own_memory(self) -> Span | None:
        return self._gate.span if self._gate else None

    def can_be_bypassed(self) -> bool:
        return bool(self._gate and self._gate.can_be_bypassed())

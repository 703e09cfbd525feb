"""The usual block source: a uprobe on each of the allocator's functions."""

from tracer.memory.sources.probes import Plan, Probes
from tracer.memory.sources.source import BlockSource, Program
from tracer.process.ptrace.holds import Hold
from tracer.recording.channel import KernelChannel
from tracer.sampling import sample_distances


class UprobeSource(BlockSource):
    """Sees every call. If the trace is sampled, the BPF program picks the calls to record."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes

    def prepare(self, program: Program, hold: Hold | None) -> Plan:
        return self._probes.plan(program.process, program.objects, program.allocators)


def sample_in_kernel(kernel: KernelChannel, rate: int) -> None:
    """Has the BPF program pass over all but one block in about `rate` bytes."""
    distances = sample_distances(rate).tobytes()
    with kernel.maps["distances"].memory(0, len(distances)) as memory:
        memory[:] = distances

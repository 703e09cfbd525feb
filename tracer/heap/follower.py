"""What is done while a launched or followed process is held: at a fork, an exec and its exit."""

from collections.abc import Sequence

from tracer.capture.heap import HeapActivity, Holder
from tracer.capture.run import ProcessInfo
from tracer.errors import MemtraceError
from tracer.heap.accounts import Accounts
from tracer.heap.attachment import Attachment
from tracer.heap.options import HeapOptions
from tracer.heap.overhead import OverheadGuard
from tracer.heap.scanning import finished_stack
from tracer.heap.traced import TracedHeap
from tracer.kernel.tracing import Kernel
from tracer.stacks.collector import StackCollector
from tracer.target.escort import load_libraries
from tracer.target.process import Process, Stat
from tracer.target.ptrace import Tracee

_MAX_ENDED_CHILDREN = 1000


class Follower:
    """The escort's listener."""

    def __init__(
        self,
        kernel: Kernel,
        stacks: StackCollector,
        attachment: Attachment,
        accounts: Accounts,
        options: HeapOptions,
    ) -> None:
        self._kernel = kernel
        self._stacks = stacks
        self._attachment = attachment
        self._heaps = attachment.heaps
        self._accounts = accounts
        self._options = options
        # The followed children that have exited, if they left anything, and how many did not.
        self.ended: list[tuple[ProcessInfo, list[Holder], HeapActivity]] = []
        self.ended_unlisted = 0

    def on_fork(self, process: Process) -> None:
        parent = self._heaps.get(Stat.read(process.folder).parent)
        if not parent or not self._options.follow:
            return
        # The child of a vfork borrows its parent's memory until it execs.
        if self._kernel.describe(process.folder).image != parent.image:
            guard = OverheadGuard(self._options.max_overhead) if parent.guard else None
            self._follow(TracedHeap(process, guard, is_followed=True), parent)

    def on_exec(self, process: Process, tracee: Tracee) -> None:
        load_libraries(process, tracee)
        heap = self._heaps.get(process.pid) or TracedHeap(process, is_followed=True)
        self._follow(heap, held=tracee)

    def on_exit(self, process: Process, threads: Sequence[Tracee]) -> None:
        heap = self._heaps.get(process.pid)
        if not heap or heap.final:
            return
        self._accounts.scan(
            heap, lambda s: s.scan_held(threads, finished_stack(self._stacks, process, threads))
        )
        heap.final = holders, activity = self._accounts.report_on(heap, has_exited=True)
        if not heap.is_followed:
            self._attachment.detach(heap)
            return
        self._attachment.forget(heap)
        if all(holder.lost_count == 0 for holder in holders if holder.source == "heap"):
            self.ended_unlisted += 1
        elif len(self.ended) < _MAX_ENDED_CHILDREN:
            info = ProcessInfo(process.pid, heap.process.name, ending="exited")
            self.ended.append((info, holders, activity))
        else:
            self._kernel.control.dropped_stacks += len(holders)

    def _follow(
        self, heap: TracedHeap, parent: TracedHeap | None = None, held: Tracee | None = None
    ) -> None:
        try:
            self._attachment.attach(heap, parent, held)
            if heap.gate:
                heap.gate.poll()
        except MemtraceError as error:
            self._attachment.notes.add(f"Not traced: {error.cause}")

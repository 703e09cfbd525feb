"""The census of a live process."""

import contextlib
import functools
import signal
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracer.arrays import Flags
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.commands.heap.census import Result, describe_memory, too_large, with_scan
from tracer.commands.heap.grouping import Grouper
from tracer.errors import MemtraceError
from tracer.kernel.requirements import require_tracing
from tracer.memory.live_account import image_in_proc, resident_pages
from tracer.memory.reachability.graph import TooManyPointers
from tracer.memory.regions import Region, read_regions
from tracer.memory.scan.scanner import ScanFailed, Scanned, Scanner
from tracer.memory.scan.walked import TooManyBlocks, WalkedBlocks, find_glibc
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Process, read_status
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.recording.channel import KernelChannel
from tracer.session.progress import Interrupted, Progress

# sigaltstack takes no less.
_LEAST_SIGNAL_STACK = 2048
_FAULTS = 1 << signal.SIGSEGV - 1 | 1 << signal.SIGBUS - 1


class LiveCensus:
    """Uses BPF if it may, to read sleeping threads and the kernel's queues without waking any."""

    def __init__(self, progress: Progress, *, pause: bool, payloads: bool) -> None:
        self._progress = progress
        self._pause = pause
        self._payloads = payloads
        self._owned = contextlib.ExitStack()

    def close(self) -> None:
        self._owned.close()

    def take(self, process: Process) -> Result:
        try:
            space = AddressSpace(process.live_folder())
            result = self._take(process)
            if space.is_current:
                return result
        except PermissionError:
            raise MemtraceError(
                f"You may not read the memory of {process}.",
                "Run it with sudo. Without, it must be your own process, and the sysctl "
                "kernel.yama.ptrace_scope must be 0.",
            ) from None
        except TooManyBlocks, TooManyPointers:
            raise too_large(process) from None
        except ProcessLookupError, FileNotFoundError:
            pass
        raise MemtraceError(
            f"{process} exited or called exec while its memory was read.",
            "Try again on one that runs on.",
        )

    def _take(self, process: Process) -> Result:
        image = image_in_proc(process)
        memory = image.memory
        glibc, found, reason = find_glibc(image), None, None
        # The account must be of the same moment as the walk.
        readings: list[list[Region]] = []
        blocks = WalkedBlocks(glibc, lambda: readings.append(read_regions(process)))
        try:
            found = self._scan(process, blocks) if glibc else None
        except ScanFailed as failure:
            reason = failure.caveat
        except Interrupted:
            reason = Caveat(CaveatKind.SCAN_INTERRUPTED)
        regions = readings[-1] if readings else read_regions(process)
        image = found.image if found else image
        touched = image.memory.pages
        resident = resident_pages(process, regions, touched)
        census = describe_memory(process.pid, image, regions, resident, blocks, glibc)
        if not blocks.typed:
            return replace(census, not_scanned=reason), []
        grouper = Grouper(blocks.chunks, blocks.typed, touched)
        if found:
            self._progress.show(f"Reading the heap of {process}: finding who keeps what")
            census = with_scan(
                census, found, blocks.chunks, grouper, self._maybe_signal_stacks(process, found)
            )
        else:
            grouper.add_unscanned()
        groups = grouper.groups(process.pid, memory if self._payloads else None)
        return replace(census, not_scanned=reason), groups

    def _scan(self, process: Process, blocks: WalkedBlocks) -> Scanned:
        def show_progress(describe: Callable[[], str]) -> None:
            if self._progress.is_due():
                self._progress.show(f"Reading the heap of {process}: {describe()}")

        try:
            scanner = Scanner(self._kernel, self._supervisor, process, blocks, show_progress)
            return scanner.scan_paused() if self._pause else scanner.scan_gently()
        finally:
            self._supervisor.let_go()

    def _maybe_signal_stacks(self, process: Process, found: Scanned) -> Flags | None:
        """A program that catches faults may have a stack for that, known only to the kernel."""
        if self._kernel or not int(read_status(process.live_folder())["SigCgt"], 16) & _FAULTS:
            return None
        sizes = found.links.nodes.extents.sizes
        is_large = (found.held_by == 0) & (sizes >= _LEAST_SIGNAL_STACK)
        values, counts = np.unique(sizes[is_large], return_counts=True)
        return is_large & np.isin(sizes, values[counts <= len(found.image.threads)])

    @functools.cached_property
    def _kernel(self) -> KernelChannel | None:
        with contextlib.suppress(MemtraceError):
            require_tracing()
            return self._owned.enter_context(contextlib.closing(KernelChannel(["memory/peek.c"])))
        return None

    @functools.cached_property
    def _supervisor(self) -> PtraceSupervisor:
        supervisor = PtraceSupervisor(has_bpf=bool(self._kernel))
        return self._owned.enter_context(contextlib.closing(supervisor))

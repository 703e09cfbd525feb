"""Notices what a process did around the probes, so that seeing little is not taken for calm."""

import contextlib
from collections.abc import Iterator, Sequence

from tracer.capture.heap import Holder, Moment
from tracer.heap.options import HeapOptions
from tracer.heap.traced import TracedHeap
from tracer.kernel.pages import touched_pages
from tracer.target.loader import loaded_objects
from tracer.target.mappings import read_mappings
from tracer.target.memory import PAGE, inside
from tracer.target.process import Process
from tracer.units import counted, format_size

# An allocator or a pool may free a few blocks that it made for itself, inside another call.
_LEAST_UNSEEN, _LEAST_UNSEEN_SHARE = 8, 0.01
# Huge pages, and an allocator's own tables, account for some growth.
_LEAST_GROWTH, _LEAST_GROWTH_WHILE_FREEING = 2**23, 2**18
_LEAST_MAPPED = 5 * 2**19
_BYTES_BESIDE_A_BLOCK = 32
_SAMPLING_ERROR = 8


def unseen_activity(
    heap: TracedHeap,
    options: HeapOptions,
    history: Sequence[Moment],
    peak: int,
    holders: Sequence[Holder],
    mapped_by_allocator: int,
) -> Iterator[str]:
    """Each completes "This report is incomplete, because ..."."""
    process, usage = heap.process, heap.usage
    first, last = (history[0].resident, history[-1].resident) if history else (None, None)
    growth = last.anonymous + last.swap - first.anonymous - first.swap if first and last else 0
    if heap.ungated:
        yield f"--fast misses calls in {', '.join(sorted(heap.ungated))} (use --sample)"
    only_frees = usage["frees"] * _LEAST_UNSEEN_SHARE > usage["allocations"] + 1
    if usage["unseen_allocations"] > max(_LEAST_UNSEEN, usage["frees"] * _LEAST_UNSEEN_SHARE):
        yield f"{process} allocates by a path that memtrace does not see, and frees those blocks"
    elif only_frees and growth > _LEAST_GROWTH_WHILE_FREEING:
        calls = (
            f"{counted(usage['frees'], 'free')} and {counted(usage['allocations'], 'allocation')}"
        )
        yield f"{process} grew while memtrace saw {calls}"
    if misses_frees(heap, options) and not heap.glibc:
        yield f"{process} frees by a path that memtrace does not see"

    # These hold memory that is known to be left out.
    is_filtered = options.min_size or options.max_size is not None
    if is_filtered or heap.go or heap.has_leak_sanitizer or heap.is_cut_off or heap.before_exec:
        return
    explained = peak + sum(
        each.weight if each.source == "mmap" else each.count * _BYTES_BESIDE_A_BLOCK
        for each in holders
    )
    expected = 2 * explained + _SAMPLING_ERROR * options.sample
    allowed = expected + _LEAST_GROWTH
    # A launched program's allocator sets itself up before any call.
    if heap.attached_root and mapped_by_allocator > expected + _LEAST_MAPPED:
        size = format_size(mapped_by_allocator)
        yield f"the allocator of {process} took {size} for calls that memtrace did not see"
    elif growth > allowed and growth - _static_bytes(process) > allowed:
        yield (
            f"the private memory of {process} grew by {format_size(growth)}, and the calls that "
            f"memtrace saw explain {format_size(explained)}"
        )


def misses_frees(heap: TracedHeap, options: HeapOptions) -> bool:
    """A block was handed out while it still counted as held. A pool's first is at its arena."""
    allowed = heap.usage["allocations"] // 20 if options.allocator.pool else 0
    return not heap.is_gated and heap.usage["unseen_frees"] > allowed


def _static_bytes(process: Process) -> int:
    """What it has touched of its globals and its first stack, which no call allocates."""
    with contextlib.suppress(OSError):
        data = [
            (each.bias + segment.address, each.bias + segment.address + segment.memory_size)
            for each in loaded_objects(process)
            for segment in each.elf.segments
            if segment.is_data
        ]
        mappings = read_mappings(process)
        data += [(each.start, each.end) for each in mappings if each.path == "[stack]"]
        return int(inside(touched_pages(process, mappings), data).sum()) * PAGE
    return 0

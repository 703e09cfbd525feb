"""Notices what a process did around the probes, so that seeing little is not taken for calm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Holder, Moment, Source
from tracer.capture.model.processes import ProcessInfo
from tracer.commands.leaks.options import HeapOptions
from tracer.recording.blocks.tables import Usage

# An allocator or a pool may free a few blocks that it made for itself, inside another call.
_LEAST_UNSEEN, _LEAST_UNSEEN_SHARE = 8, 0.01
# Huge pages, and an allocator's own tables, account for some growth.
_LEAST_GROWTH, _LEAST_GROWTH_WHILE_FREEING = 2**23, 2**18
_LEAST_MAPPED = 5 * 2**19
_BYTES_BESIDE_A_BLOCK = 32
_SAMPLING_ERROR = 8


@dataclass(frozen=True)
class Coverage:
    """What is known of how much of a process's heap activity the probes could see."""

    process: ProcessInfo
    usage: Usage
    missed_files: frozenset[str]
    # Whether frees go unseen, under an allocator whose free blocks cannot be recognised.
    has_unknown_frees: bool
    # Whether some of its memory is known to be left out, so that growth proves nothing.
    is_partial: bool
    # A launched program's allocator sets itself up before any call.
    was_running: bool
    # Its resident globals and first stack. They are measured only if `may_have_grown`.
    static_bytes: int


def may_have_grown(history: Sequence[Moment]) -> bool:
    return _growth(history) > _LEAST_GROWTH


def unseen_activity(
    coverage: Coverage,
    options: HeapOptions,
    history: Sequence[Moment],
    peak: int,
    holders: Sequence[Holder],
    mapped_by_allocator: int,
) -> Iterator[Caveat]:
    """Yields the reasons why the report is incomplete."""
    process, usage, growth = coverage.process, coverage.usage, _growth(history)
    if coverage.missed_files:
        yield Caveat(CaveatKind.CALLS_AROUND_GATE, name=", ".join(sorted(coverage.missed_files)))
    only_frees = usage["frees"] * _LEAST_UNSEEN_SHARE > usage["allocations"] + 1
    if usage["unseen_allocations"] > max(_LEAST_UNSEEN, usage["frees"] * _LEAST_UNSEEN_SHARE):
        yield Caveat(CaveatKind.UNSEEN_ALLOCATIONS, process)
    elif only_frees and growth > _LEAST_GROWTH_WHILE_FREEING:
        yield Caveat(
            CaveatKind.GREW_WHILE_FREEING, process, figures=(usage["frees"], usage["allocations"])
        )
    if coverage.has_unknown_frees:
        yield Caveat(CaveatKind.UNSEEN_FREES, process)
    if coverage.is_partial or options.min_size or options.max_size is not None:
        return

    explained = peak + sum(
        each.weight if each.source == Source.MMAP else each.count * _BYTES_BESIDE_A_BLOCK
        for each in holders
    )
    expected = 2 * explained + _SAMPLING_ERROR * options.sample
    if coverage.was_running and mapped_by_allocator > expected + _LEAST_MAPPED:
        yield Caveat(CaveatKind.ALLOCATOR_GREW, process, figures=(mapped_by_allocator,))
    elif growth - coverage.static_bytes > expected + _LEAST_GROWTH:
        yield Caveat(CaveatKind.MEMORY_GREW, process, figures=(growth, explained))


def _growth(history: Sequence[Moment]) -> int:
    private = [each.resident.anonymous + each.resident.swap for each in history]
    return private[-1] - private[0] if private else 0

"""Cuts a capture down to a size, and counts what it leaves out."""

from dataclasses import replace

from tracer.capture.calls import CallsCapture
from tracer.capture.children import ForksCapture, SpinsCapture
from tracer.capture.findings import Capture
from tracer.capture.heap import HeapCapture, Holder
from tracer.capture.rss import RssCapture
from tracer.capture.run import Run
from tracer.units import counted, format_size


def cut_down(capture: Capture, share: float) -> Capture:
    """Keeps about that share of its bulk, and what matters most in it."""
    match capture:
        case CallsCapture():
            kept = capture.calls[: int(len(capture.calls) * share)]
            not_kept = capture.calls_not_kept + len(capture.calls) - len(kept)
            return replace(capture, calls=kept, calls_not_kept=not_kept)
        case HeapCapture() | RssCapture():
            ranked = sorted(
                capture.holders, key=lambda h: (not h.lost_count, not h.is_growing, -h.weight)
            )
            listed = sum(len(each.blocks) for each in ranked)
            run, holders = (_fewer_blocks if listed else _fewer_stacks)(capture.run, ranked, share)
            return replace(capture, run=run, holders=tuple(holders))
        case ForksCapture():
            crashes = capture.crashes[: int(len(capture.crashes) * share)]
            run = _without(capture.run, len(capture.crashes) - len(crashes), "finding")
            return replace(capture, run=run, crashes=crashes)
        case SpinsCapture():
            spins = capture.spins[: int(len(capture.spins) * share)]
            run = _without(capture.run, len(capture.spins) - len(spins), "spin")
            return replace(capture, run=run, spins=spins)


def _fewer_blocks(run: Run, holders: list[Holder], share: float) -> tuple[Run, list[Holder]]:
    """The totals stay whole."""
    kept = [replace(h, blocks=h.blocks[: int(len(h.blocks) * share)]) for h in holders]
    left_out = sum(
        len(old.blocks) - len(new.blocks) for old, new in zip(holders, kept, strict=True)
    )
    note = f"The capture had no room for the addresses of {counted(left_out, 'block')}."
    return replace(run, notes=(*run.notes, note)), kept


def _fewer_stacks(run: Run, holders: list[Holder], share: float) -> tuple[Run, list[Holder]]:
    count = int(len(holders) * share)
    size = format_size(sum(each.weight for each in holders[count:]))
    return _without(run, len(holders) - count, "stack", f", with {size}"), holders[:count]


def _without(run: Run, count: int, noun: str, detail: str = "") -> Run:
    note = f"The capture had no room for {counted(count, noun)}{detail}."
    dropped = replace(run.dropped, stacks=run.dropped.stacks + count)
    return replace(run, dropped=dropped, notes=(*run.notes, note))

"""Cuts a capture down to a size, and counts what it leaves out."""

from dataclasses import replace

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import HeapCapture, Holder
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture, Dropped, Run
from tracer.capture.model.syscalls import CallsCapture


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
        case _:
            items = capture.items[: int(len(capture.items) * share)]
            left_out = Caveat(
                CaveatKind.NO_ROOM_FOR_FINDINGS, figures=(len(capture.items) - len(items),)
            )
            return replace(capture.with_items(items), run=_without(capture.run, left_out))


def _fewer_blocks(run: Run, holders: list[Holder], share: float) -> tuple[Run, list[Holder]]:
    """The totals stay whole."""
    kept = [replace(h, blocks=h.blocks[: int(len(h.blocks) * share)]) for h in holders]
    left_out = sum(
        len(old.blocks) - len(new.blocks) for old, new in zip(holders, kept, strict=True)
    )
    note = Caveat(CaveatKind.NO_ROOM_FOR_BLOCKS, figures=(left_out,))
    return replace(run, notes=(*run.notes, note)), kept


def _fewer_stacks(run: Run, holders: list[Holder], share: float) -> tuple[Run, list[Holder]]:
    count = int(len(holders) * share)
    figures = (len(holders) - count, sum(each.weight for each in holders[count:]))
    return _without(run, Caveat(CaveatKind.NO_ROOM_FOR_STACKS, figures=figures)), holders[:count]


def _without(run: Run, note: Caveat) -> Run:
    """Adds the note, and counts its first figure as dropped stacks."""
    dropped = run.dropped + Dropped(stacks=int(note.figures[0]))
    return replace(run, dropped=dropped, notes=(*run.notes, note))

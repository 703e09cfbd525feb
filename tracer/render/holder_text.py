"""Single stacks, as the entries of a report."""

from collections.abc import Sequence

from tracer.analysis.callers import caller_index
from tracer.analysis.stack_findings import is_telling
from tracer.capture.model.heap import Holder, Source
from tracer.render.heap_facts import amount, blocks, caller_of
from tracer.render.sections import Paragraph, RankedStack, Section
from tracer.render.stack_text import frame_name
from tracer.render.words import describe_root
from tracer.units import counted, format_change, format_size


def holder_entries(holders: Sequence[Holder], top: int, *, is_judged: bool) -> list[Section]:
    sections: list[Section] = [
        holder_entry_of(rank, holder, is_judged=is_judged)
        for rank, holder in enumerate(holders[:top], 1)
    ]
    if rest := holders[top:]:
        left_out = f"{counted(len(rest), 'smaller stack')} with {amount(rest)}"
        sections.append(Paragraph(f"{left_out} not shown: raise --top to see more."))
    return sections


def holder_entry_of(rank: int, holder: Holder, *, is_judged: bool) -> RankedStack:
    """With no `is_judged`, the trace was too short to call it steady."""
    label = holder.verdict.upper() if is_judged or holder.is_growing else "HELD"
    title = f"{label}  {amount([holder])}"
    if holder.lost_count:
        title = f"LOST  {blocks(holder.lost_bytes or 0, holder.lost_count)}"
    listed = [
        f"block {block.address:#x}: {counted(block.size, 'byte')}, {block.age:.1f} s old"
        for block in holder.blocks
    ]
    details = " ".join(_details(holder))
    return RankedStack(rank, title + origin_of(holder), details, holder.stack, listed)


def origin_of(holder: Holder) -> str:
    """Returns the end of a title: the frame to blame, and what that called."""
    frames, caller = holder.stack.frames, caller_index(holder.stack, holder.wrappers)
    through = frame_name(frames[caller - 1], 40) if caller else _function(holder.allocated_by)
    return f" from {caller_of(holder)}" * bool(frames) + f", by {through}" * bool(through)


def _function(symbol: str | None) -> str | None:
    return "operator new" if symbol and symbol.startswith(("_Znw", "_Zna")) else symbol


def _details(holder: Holder) -> list[str]:
    details = []
    if holder.error_bytes is not None:
        details.append(f"Sampled: an estimate, give or take {format_size(holder.error_bytes)}.")
    if holder.before_exec:
        details.append("An exec freed it.")
    if holder.growth_bytes and holder.source == Source.GO:
        details.append(f"{format_change(holder.growth_bytes)} during the trace.")
    if holder.resident_bytes is not None:
        details.append(f"{format_size(holder.resident_bytes)} of it is resident.")
    if holder.indirect_bytes:
        details.append(
            f"{format_size(holder.indirect_bytes)} of it is lost only with other lost blocks."
        )
    if holder.unproven_count:
        unproven = blocks(holder.unproven_bytes, holder.unproven_count)
        details.append(f"No pointer was found to {unproven}.")
    if holder.bytes_per_hour:
        details.append(f"It grows by {format_size(holder.bytes_per_hour)} an hour.")
    if holder.replaced_bytes:
        details.append(f"{format_size(holder.replaced_bytes)} of it replaced older blocks.")
    if 2 * holder.untouched_bytes > holder.bytes:
        details.append(f"{format_size(holder.untouched_bytes)} of it was never touched.")
    root = holder.held_by and is_telling(holder.held_by) and describe_root(holder.held_by)
    if holder.lost_count and holder.lost_count < holder.count:
        kept = blocks(holder.bytes - (holder.lost_bytes or 0), holder.count - holder.lost_count)
        details.append(f"Another {kept} is kept{f' by {root}' if root else ''}.")
    elif root:
        details.append(f"Kept by {root}.")
    return details

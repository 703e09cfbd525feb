"""The stacks of glibc's threads, found by the control block at the top of each.

From glibc 2.42, a stack's guard is no mapping of its own, and neighbouring stacks merge into one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracer.arch.cpu import SELF_POINTER_WORDS
from tracer.arrays import Words
from tracer.process.image.memory import PAGE, Memory, is_touched, words_at

# A struct pthread is smaller than this, and ends a stack but for its alignment.
_MAX_CONTROL_BLOCK_BYTES = PAGE
_ALIGNMENT_WORDS = 8


@dataclass(frozen=True)
class ThreadStack:
    """The stack of one thread, running or ended, from its start to its control block."""

    start: int
    # Also its thread pointer.
    control_block: int
    # One with no guard may be the program's own memory, and be used again after its thread.
    has_guard: bool


def stack_of(memory: Memory, control_block: int) -> ThreadStack | None:
    """A struct pthread has the start of its stack, the size and the guard's size side by side."""
    count = _MAX_CONTROL_BLOCK_BYTES // 8
    if not is_touched(memory, control_block + 8 * count):
        count = (PAGE - control_block % PAGE) // 8
    words = words_at(memory, control_block, count)
    starts, sizes, guards = words[:-2], words[1:-1], words[2:]
    is_stack = (starts > 0) & (starts < control_block) & (guards < sizes) & (guards % PAGE == 0)
    is_stack &= (sizes < 2**40) & (starts + sizes - np.uint64(control_block + 1) < PAGE)
    for at in np.flatnonzero(is_stack).tolist():
        return ThreadStack(int(starts[at]), control_block, bool(guards[at]))
    return None


def stacks_ending_in(memory: Memory, pages: Words) -> Iterator[ThreadStack]:
    """Yields the stacks whose control blocks are on these pages. Such a block points at itself."""
    offsets = np.arange(0, PAGE, 8 * _ALIGNMENT_WORDS, dtype=np.uint64)
    for batch, rows in memory.among(pages).batches():
        own = np.add.outer(batch, offsets)
        is_block = np.all([rows[:, at::_ALIGNMENT_WORDS] == own for at in SELF_POINTER_WORDS], 0)
        yield from filter(None, (stack_of(memory, each) for each in own[is_block].tolist()))

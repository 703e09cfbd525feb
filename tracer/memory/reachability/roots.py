"""What memory counts as a root."""

import bisect
import enum
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tracer.arch.cpu import FLOATING_POINT_AFTER_SP, RED_ZONE
from tracer.arrays import Span, Words, index_in, inside
from tracer.memory.glibc.arenas import GLIBC_ARENA_ALIGNMENT
from tracer.memory.glibc.thread_stacks import ThreadStack, stack_of, stacks_ending_in
from tracer.process.image.image import ProcessImage, ThreadState
from tracer.process.image.mappings import Mapping
from tracer.process.image.memory import PAGE, Memory

_SEARCHED_BYTES = 2**24
# A guess at a stack's frames, where its end is not known.
_ABOVE_STACK_POINTER = 2**14


class Place(enum.IntEnum):
    """Stands for the address of a root that is not in the process's memory."""

    REGISTER = enum.auto()
    EPOLL = enum.auto()
    EVENTFD = enum.auto()
    PIPE = enum.auto()
    SOCKET = enum.auto()
    IO_URING = enum.auto()
    AIO = enum.auto()
    SIGNAL = enum.auto()
    SIGNAL_STACK = enum.auto()
    FILE = enum.auto()
    # No pointer was seen, but the block came or went during the scan.
    CHANGING = enum.auto()


def dead_stack_spans(image: ProcessImage) -> list[Span]:
    """What lies below each stack pointer, and the stacks that glibc keeps from ended threads."""
    memory, mappings, threads = image.memory, image.mappings, image.threads
    spans, stack_pointers = [], sorted(thread.sp for thread in threads)
    owners = {thread.thread_pointer: thread for thread in threads}
    for stack in _stacks(memory, mappings, threads):
        first, last = (
            bisect.bisect(stack_pointers, at) for at in (stack.start, stack.control_block)
        )
        users, owner = stack_pointers[first:last], owners.get(stack.control_block)
        if owner and users == [owner.sp]:
            spans.append((stack.start, max(stack.start, owner.sp - RED_ZONE)))
        elif stack.has_guard and not (users or owner):
            spans.append((stack.start, stack.control_block))
    for main in (each for each in mappings if each.path == "[stack]"):
        if len(users := [sp for sp in stack_pointers if main.start <= sp < main.end]) == 1:
            spans.append((main.start, max(main.start, users[0] - RED_ZONE)))
    suspended = _suspended_stack_pointers(memory, mappings, spans, threads)
    ends = suspended.take(suspended.searchsorted(np.array([a for a, _ in spans], np.uint64)))
    return [
        (start, max(start, min(end, other - RED_ZONE)))
        for (start, end), other in zip(spans, ends.tolist(), strict=True)
    ]


def _suspended_stack_pointers(
    memory: Memory,
    mappings: Sequence[Mapping],
    dead: Sequence[Span],
    threads: Sequence[ThreadState],
) -> Words:
    """Returns the saved stack pointers that lie in the part of a stack that looks dead.

    If a coroutine or a signal handler runs on a local array, frames below it are still live.

    Their ucontext_t is looked for in the globals and in the live part of the stacks. It has the
    stack pointer, then the instruction pointer, and later the address of the floating-point
    registers that follow it. The result is in order, and ends with 2**63.
    """
    stack_pointers = sorted(thread.sp for thread in threads)
    places = []
    for before, each in zip((None, *mappings), mappings, strict=False):
        first, last = (bisect.bisect_left(stack_pointers, at) for at in (each.start, each.end))
        is_zeroed_data = before and before.inode and before.end == each.start
        if first < last:
            places += [
                (at, min(each.end, at + _SEARCHED_BYTES)) for at in stack_pointers[first:last]
            ]
        elif each.permissions == "rw-p" and (each.inode or is_zeroed_data):
            places.append((each.start, min(each.end, each.start + _SEARCHED_BYTES)))
    code = [(each.start, each.end) for each in mappings if each.is_code_file]
    pages = memory.pages[inside(memory.pages, [(a - a % PAGE, b) for a, b in places])]
    found = [np.array([2**63], np.uint64)]
    for batch, rows in memory.among(pages).batches():
        words = rows.reshape(-1)
        addresses = np.add.outer(batch, np.arange(0, PAGE, 8, dtype=np.uint64)).reshape(-1)
        saved = np.flatnonzero((words - addresses < PAGE)[FLOATING_POINT_AFTER_SP:])
        is_context = inside(addresses[saved], places) & inside(words[saved + 1], code)
        is_context &= ~inside(addresses[saved], dead)
        found.append(words[saved[is_context & inside(words[saved], dead)]])
    return np.sort(np.concatenate(found))


def _stacks(
    memory: Memory, mappings: Sequence[Mapping], threads: Sequence[ThreadState]
) -> Iterator[ThreadStack]:
    """Yields the stacks of threads, live and ended.

    Nothing is touched just above a stack, but perhaps a guard.
    """
    anonymous = [each for each in mappings if not each.inode and each.path != "[heap]"]
    pages = memory.pages[inside(memory.pages, [(each.start, each.end) for each in anonymous])]
    is_last = ~index_in(pages, pages + np.uint64(2 * PAGE))[1]
    is_last |= ~index_in(pages, pages + np.uint64(PAGE))[1]
    is_last |= np.isin(pages, np.array([each.end - PAGE for each in anonymous], np.uint64))
    found = {each.control_block: each for each in stacks_ending_in(memory, pages[is_last])}
    yield from found.values()
    for pointer in {each.thread_pointer for each in threads} - found.keys():
        at = bisect.bisect(mappings, pointer, key=lambda each: each.start) - 1
        if at < 1 or pointer >= (own := mappings[at]).end:
            continue
        if stack := stack_of(memory, pointer):
            yield stack
        # Another C library's stack is a mapping above a guard.
        elif mappings[at - 1].guards(own) and not own.inode and own.start % GLIBC_ARENA_ALIGNMENT:
            yield ThreadStack(own.start, pointer, has_guard=True)


def stack_spans(image: ProcessImage) -> list[Span]:
    """Returns where the threads' stacks are. Other memory may share a mapping with one."""
    spans = [(each.start, each.end) for each in image.mappings if each.path == "[stack]"]
    for stack in _stacks(image.memory, image.mappings, image.threads):
        spans.append((stack.start - stack.start % PAGE, stack.control_block + PAGE // 2))
    for before, each in itertools.pairwise(image.mappings):
        users = (
            [t.sp for t in image.threads if each.start <= t.sp < each.end]
            if before.guards(each)
            else []
        )
        spans += [(each.start, min(each.end, min(users) + _ABOVE_STACK_POINTER))] if users else []
    return spans

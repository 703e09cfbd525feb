"""What memory counts as a root, and what to call a root."""

import bisect
import contextlib
import re
from collections.abc import Sequence

import numpy as np

from tracer.binary.symbolizer import Names, readable_name
from tracer.scan.threads import ThreadRoots
from tracer.target.loader import LoadedObject
from tracer.target.mappings import GLIBC_ARENA_ALIGNMENT, Mapping
from tracer.target.memory import PAGE, Memory, Span, Words, inside, is_touched
from tracer.target.process import Process, read_text
from tracer.target.x86_64 import FLOATING_POINT_AFTER_SP, RED_ZONE

# A root's address is this if it is in a register, or kept by the kernel for epoll or a timer.
IN_REGISTER, IN_KERNEL = 1, 2
_SEARCHED_BYTES = 2**24


def dead_stack_spans(
    memory: Memory, mappings: Sequence[Mapping], threads: Sequence[ThreadRoots]
) -> list[Span]:
    """What lies below each stack pointer, and the stacks that glibc keeps from ended threads."""
    spans = []
    for before, mapping in zip((None, *mappings), mappings, strict=False):
        has_guard = before and before.guards(mapping)
        is_thread_stack = has_guard and not mapping.inode and mapping.start % GLIBC_ARENA_ALIGNMENT
        if not (is_thread_stack or mapping.path == "[stack]"):
            continue
        users = [t for t in threads if mapping.start <= t.sp < mapping.end]
        owners = [t for t in threads if mapping.start <= t.thread_pointer < mapping.end]
        if len(users) == 1 and (
            [t.tid for t in owners] == [users[0].tid] or mapping.path == "[stack]"
        ):
            spans.append((mapping.start, max(mapping.start, users[0].sp - RED_ZONE)))
        elif (
            is_thread_stack
            and not users
            and not owners
            and (block := _control_block(memory, mapping))
        ):
            spans.append((mapping.start, block))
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
    threads: Sequence[ThreadRoots],
) -> Words:
    """If a coroutine or a signal handler runs on a local array, frames below it are still live.

    Their ucontext_t is looked for in the globals and in the live part of the stacks. It has the
    stack pointer, then the instruction pointer, and later the address of the floating-point
    registers that follow it. The result is in order, and ends with 2**63.
    """
    stack_pointers = sorted(thread.sp for thread in threads)
    places = []
    for before, each in zip((None, *mappings), mappings, strict=False):
        at = bisect.bisect_left(stack_pointers, each.start)
        is_zeroed_data = before and before.inode and before.end == each.start
        if at < len(stack_pointers) and stack_pointers[at] < each.end:
            places.append((stack_pointers[at], min(each.end, stack_pointers[at] + _SEARCHED_BYTES)))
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
        found.append(words[saved[is_context & inside(words[saved], dead)]])
    return np.sort(np.concatenate(found))


def _control_block(memory: Memory, stack: Mapping) -> int | None:
    """It ends a thread's stack, and its first and third words point at itself."""
    last_page = np.uint64(stack.end - PAGE)
    if not is_touched(memory, stack.end - PAGE):
        return None
    words = np.frombuffer(memory.read(stack.end - PAGE, PAGE).ljust(PAGE, b"\0"), np.uint64)
    own = last_page + np.arange(len(words) - 2, dtype=np.uint64) * np.uint64(8)
    found = own[(words[:-2] == own) & (words[2:] == own)]
    return int(found[0]) if len(found) else None


def kernel_held_values(process: Process) -> Words:
    """An event loop may keep its only pointer to a connection in epoll."""
    folder, values = process.live_folder(), []
    for link in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            if link.readlink().name == "anon_inode:[eventpoll]":
                values += re.findall(r"data: *(\w+)", read_text(folder / "fdinfo" / link.name))
    with contextlib.suppress(OSError):
        values += re.findall(r"signal: \d+/(\w+)", read_text(folder / "timers"))
    return np.array([int(value, 16) for value in values], np.uint64)


class RootNames:
    def __init__(
        self,
        objects: Sequence[LoadedObject],
        mappings: Sequence[Mapping],
        threads: Sequence[ThreadRoots],
    ) -> None:
        self._objects = objects
        self._mappings = mappings
        self._threads = threads
        self._names: dict[int, Names] = {}
        self._known = {IN_REGISTER: "a register", IN_KERNEL: "epoll or a timer, in the kernel"}

    def describe(self, address: int) -> str:
        if address not in self._known:
            self._known[address] = self._global(address) or self._region(address)
        return self._known[address]

    def _global(self, address: int) -> str | None:
        for each in self._objects:
            inner = address - each.bias
            if any(s.is_data and 0 <= inner - s.address < s.memory_size for s in each.elf.segments):
                names = self._names.setdefault(each.bias, Names(each.elf, each.mapping.name))
                symbol = names.covering(inner)
                name = (
                    f"the global {readable_name(symbol.name)}"
                    if symbol
                    else f"a global at +{inner:#x}"
                )
                return f"{name} in {each.mapping.name}"
        return None

    def _region(self, address: int) -> str:
        mapping = self._mappings[bisect.bisect(self._mappings, address, key=lambda m: m.start) - 1]
        for thread in self._threads:
            if mapping.start <= thread.sp < mapping.end:
                return f"the stack of thread {thread.tid}"
            if abs(address - thread.thread_pointer) < PAGE:
                return f"a thread-local variable of thread {thread.tid}"
        if mapping.inode:
            return f"a mapping of {mapping.name}"
        return "memory from before the trace, or not from the allocator"

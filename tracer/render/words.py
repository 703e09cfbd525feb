"""The words for the model's enums, which the text, the page and the JSON share."""

from collections.abc import Sequence

from tracer.capture.model.children import FaultPlace, Waiter, WaitKind
from tracer.capture.model.heap import AllocatorInfo, AllocatorKind, Root, RootKind
from tracer.capture.model.processes import Ending
from tracer.capture.model.run import Filtered
from tracer.units import format_size

FAULT_PLACES = {
    FaultPlace.NULL_PAGE: "null page",
    FaultPlace.STACK_GUARD: "stack guard",
    FaultPlace.UNMAPPED: "unmapped",
    FaultPlace.PAST_END_OF_FILE: "past the end of a mapped file",
    FaultPlace.NO_ACCESS: "mapped with no access",
    FaultPlace.NOT_EXECUTABLE: "not executable",
    FaultPlace.READ_ONLY: "read-only",
}
_ROOTS = {
    RootKind.STACK: "the stack of thread {0.tid}",
    RootKind.THREAD_LOCAL: "a thread-local variable of thread {0.tid}",
    RootKind.MAPPED_FILE: "a mapping of {0.module}",
    RootKind.OTHER_MEMORY: "memory from before the trace, or not from the allocator",
    RootKind.REGISTER: "a register",
    RootKind.EPOLL: "epoll or a timer, in the kernel",
    RootKind.EVENTFD: "an eventfd, in the kernel",
    RootKind.PIPE: "a pipe, in the kernel",
    RootKind.SOCKET: "a socket, in the kernel",
    RootKind.IO_URING: "io_uring, in the kernel",
    RootKind.AIO: "an AIO request, in the kernel",
    RootKind.SIGNAL: "a queued signal, in the kernel",
    RootKind.SIGNAL_STACK: "a thread's signal stack, in the kernel",
    RootKind.CHANGING: "something that changed during the scan",
    RootKind.FILE: "a memfd or a deleted file",
}
_WAITS = {
    WaitKind.CHILD: "{}",
    WaitKind.PIPE: "{} on its pipe",
    WaitKind.POLLING: "{}, between calls of wait4",
}


def describe_ending(ending: Ending) -> str:
    """Completes "The process ..."."""
    if ending.signal:
        return f"was killed by {ending.signal}" + " from the OOM killer" * ending.is_oom_victim
    return f"exited with status {ending.status}" if ending.status else "exited"


def describe_root(root: Root) -> str:
    if root.kind != RootKind.GLOBAL:
        return _ROOTS[root.kind].format(root)
    name = f"a global at +{root.offset:#x}" if root.symbol is None else f"the global {root.symbol}"
    return f"{name} in {root.module}"


def describe_allocators(allocators: Sequence[AllocatorInfo]) -> str:
    return ", ".join(map(_allocator, allocators))


def describe_wait(waiter: Waiter) -> str:
    return _WAITS[waiter.kind].format(waiter.call)


def describe_filter(counts: Filtered) -> str:
    total = counts.kept + counts.left_out
    return f"--focus and --ignore leave out {counts.left_out:,} of {total:,} stacks."


def _allocator(allocator: AllocatorInfo) -> str:
    match allocator.kind:
        case AllocatorKind.LIBRARY:
            return f"{allocator.name} in {allocator.module}"
        case AllocatorKind.POOL:
            return f"a pool in {allocator.module}"
        case AllocatorKind.GO_PROFILE:
            every = format_size(allocator.sample)
            return f"Go's heap profile (as of its last collection, sampled every {every})"
        case AllocatorKind.IMPORTED_PROFILE:
            return "a pprof heap profile"

"""What a stack says about a fork: whether it is in a fork handler, and whose code is implicated."""

import re

from tracer.capture.model.stacks import NOT_CODE, SIGNAL_FRAME, Frame, Stack

_FORK = {"fork", "__fork", "__libc_fork"}
_FORK_INTERNALS = re.compile(r"_Fork|arch_fork|__run_(pre|post)?fork_handlers|__fork_handler")
_C_LIBRARY = re.compile(r"(libc|libpthread|ld-(linux|musl)-[\w-]+)(-[\d.]+)?\.so[\d.]*|\[vdso]")


def fork_handler_index(stack: Stack) -> int | None:
    """The frame that fork() called, if the stack is inside such a call."""
    frames = stack.frames
    fork = next((at for at, frame in enumerate(frames) if frame.function in _FORK), 0)
    for at in reversed(range(fork)):
        frame = frames[at]
        is_internal = _FORK_INTERNALS.fullmatch(frame.function or "")
        # Without libc's symbols, the function that runs the handlers has no name.
        if not is_internal and (frame.function or frame.module != frames[fork].module):
            return at
    return None


def implicated_module(stack: Stack) -> str | None:
    """Returns the fork handler's module, or else the innermost one outside the C library."""
    index = fork_handler_index(stack)
    if index is None:
        index = own_frame_index(stack)
    return (
        None
        if index is None or stack.frames[index].module == NOT_CODE
        else stack.frames[index].module
    )


def own_frame_index(stack: Stack) -> int | None:
    """The innermost frame outside the C library."""
    return next((at for at, frame in enumerate(stack.frames) if _is_own(frame)), None)


def _is_own(frame: Frame) -> bool:
    is_nowhere = frame.module == NOT_CODE or frame.function == SIGNAL_FRAME
    return not (is_nowhere or _C_LIBRARY.fullmatch(frame.module))

"""Which frame of a stack is the one to blame: the first above the allocation wrappers."""

import functools
import re
from collections.abc import Collection

from tracer.analysis.function_names import plain_name
from tracer.capture.model.heap import Holder
from tracer.capture.model.stacks import Frame, Stack

_SUPPORT_LIBRARIES = re.compile(
    r"(libc|ld-(linux|musl)-[\w-]+|libstdc\+\+|libc\+\+(abi)?|libglib-2\.0|libtalloc"
    r"|libjemalloc|libtcmalloc\w*|libmimalloc)(-[\d.]+)?\.so[\d.]*"
)
_WRAPPERS = re.compile(
    r"""
      operator\ new.* | _*(GI_+)?(strn?dup|wcsdup|v?asprintf(_chk|_internal)?)
    | <?(std|__gnu_cxx)::.* | <(alloc|core|hashbrown)::.*
    | __(rust|rdl|rg)_\w*alloc\w* | __rustc::.*
    | <&?([iuf]\d+|[iu]size|str|char|T)\ as\ (std|alloc|core)::.*
    | g_(try_)?(malloc|realloc|slice_alloc|memdup|strn?dup)\w*
    | (x|z|s|e|ztry|\w+_x?)(malloc|calloc|realloc|zalloc|strn?dup|memdup)(_usable|_internal|2)*
    | _?Py(Mem|Object)_(Raw)?(Malloc|Calloc|Realloc) | sqlite3(Db|Mem)?(Malloc|Realloc)\w*
    | (internal/)?runtime[./].* | x?_cgo(exp)?_\w+ | crosscall2 | [\w./-]+\._(C2?func|cgo)_\w+
    | (bytes|strings|slices|maps|fmt|bufio|io|strconv|reflect|container/\w+|encoding/\w+)\..*
    """,
    re.VERBOSE,
)
# C++ may have namespaces of these names.
_RUST_CRATES = ("alloc::", "core::", "hashbrown::")
_RUST_SYMBOL = re.compile(r"_R[A-Z].*|_ZN.*17h[0-9a-f]{16}E.*")
_NEAR_FRAMES = 4
_STANDARD_SOURCES = re.compile(
    r"/include/c\+\+/|/include/(\w+-\w+-\w+/)?bits/|/rustc/|\blibrary/(core|alloc|std)/src/"
)


def caller_index(stack: Stack, wrappers: Collection[str] = ()) -> int:
    """The first frame of the program's own, or 0 if there is none.

    A frame with no name gives way to a named caller nearby. In a program, that must be the
    program's too: the event loop that calls it is not to blame. Deep in a library that has no
    source lines, the best is the function by which the library was entered.
    """
    frames, first = stack.frames, first_own_index(stack, wrappers)
    if first is None or frames[first].line:
        return first or 0
    module, near = frames[first].module, range(first, min(len(frames), first + 1 + _NEAR_FRAMES))
    named = [
        at
        for at in near
        if frames[at].function not in (None, "_start") and _is_own(frames[at], wrappers)
    ]
    if ".so" not in module:
        return next((at for at in named if frames[at].module == module), first)
    is_inside = not frames[first].function or (first and frames[first - 1].module == module)
    entry = next((at - 1 for at in near if frames[at].module != module), None)
    return entry if is_inside and entry in named else next(iter(named), first)


def first_own_index(stack: Stack, wrappers: Collection[str] = ()) -> int | None:
    for at, frame in enumerate(stack.frames):
        if _is_own(frame, wrappers):
            return at
    return None


def blamed_frame(holder: Holder) -> Frame | None:
    frames = holder.stack.frames
    return frames[caller_index(holder.stack, holder.wrappers)] if frames else None


def function_key(frame: Frame) -> str:
    """Returns a frame's function, or its place if it has no name."""
    return frame.function or f"{frame.module}+{frame.offset:#x}"


def site_key(frame: Frame) -> tuple[str, int]:
    """Returns what tells one call in the source from another."""
    return function_key(frame), frame.line or frame.offset


def _is_own(frame: Frame, wrappers: Collection[str]) -> bool:
    # With no debug information to go by, a name that says so is taken at its word.
    if not frame.line and frame.function and _is_named_allocator(frame.function):
        return False
    return not (is_wrapper(frame) or (wrappers and function_key(frame) in wrappers))


@functools.lru_cache(maxsize=2**16)
def _is_named_allocator(function: str) -> bool:
    return "alloc" in plain_name(function).rpartition("::")[2].lower()


def is_wrapper(frame: Frame) -> bool:
    if frame.inlined and frame.returns_memory:
        return True
    return _is_wrapper(frame.function or "", frame.module, frame.file or "", frame.symbol or "")


@functools.lru_cache(maxsize=2**16)
def _is_wrapper(function: str, module: str, file: str, symbol: str) -> bool:
    is_rust = file.endswith(".rs") or _RUST_SYMBOL.fullmatch(symbol)
    return bool(
        _SUPPORT_LIBRARIES.fullmatch(module)
        # In Rust, the type of a trait's method stands in angle brackets.
        or _WRAPPERS.fullmatch(function if function.startswith("<") else plain_name(function))
        or (is_rust and function.startswith(_RUST_CRATES))
        or _STANDARD_SOURCES.search(file)
    )


def wrappers_in(stack: Stack, wrappers: Collection[str]) -> tuple[str, ...]:
    """Returns those of the wrappers that lie below the stack's first own frame."""
    inner = stack.frames[: first_own_index(stack, wrappers)]
    return tuple(name for name in dict.fromkeys(map(function_key, inner)) if name in wrappers)

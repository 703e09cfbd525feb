"""Which frame of a stack is the one to blame: the first above the allocation wrappers."""

import functools
import re

from tracer.analysis.function_names import plain_name
from tracer.capture.model.stacks import Frame, Stack

_SUPPORT_LIBRARIES = re.compile(
    r"(libc|ld-(linux|musl)-[\w-]+|libstdc\+\+|libc\+\+(abi)?|libglib-2\.0|libtalloc"
    r"|libjemalloc|libtcmalloc\w*|libmimalloc)(-[\d.]+)?\.so[\d.]*"
)
_WRAPPERS = re.compile(
    r"""
      operator\ new.* | _*(GI_+)?(strn?dup|wcsdup|v?asprintf(_chk|_internal)?)
    | <?(std|__gnu_cxx|alloc|core|hashbrown)::.* | __(rust|rdl|rg)_\w*alloc\w* | __rustc::.*
    | <&?([iuf]\d+|[iu]size|str|char|T)\ as\ (std|alloc|core)::.*
    | g_(try_)?(malloc|realloc|slice_alloc|memdup|strn?dup)\w*
    | (x|z|s|e|ztry|\w+_x?)(malloc|calloc|realloc|zalloc|strn?dup|memdup)(_usable|_internal|2)*
    | _?Py(Mem|Object)_(Raw)?(Malloc|Calloc|Realloc) | sqlite3(Db|Mem)?(Malloc|Realloc)\w*
    | (internal/)?runtime[./].* | _cgo_\w+ | [\w./-]+\._Cfunc_\w+
    """,
    re.VERBOSE,
)
_STANDARD_SOURCES = re.compile(
    r"/include/c\+\+/|/include/(\w+-\w+-\w+/)?bits/|/rustc/|\blibrary/(core|alloc|std)/src/"
)


def caller_index(stack: Stack) -> int:
    """The first frame of the program's own, or 0 if there is none."""
    return next((at for at, frame in enumerate(stack.frames) if not is_wrapper(frame)), 0)


def is_wrapper(frame: Frame) -> bool:
    return _is_wrapper(frame.function or "", frame.module, frame.file or "")


@functools.lru_cache(maxsize=2**16)
def _is_wrapper(function: str, module: str, file: str) -> bool:
    return bool(
        _SUPPORT_LIBRARIES.fullmatch(module)
        # In Rust, the type of a trait's method stands in angle brackets.
        or _WRAPPERS.fullmatch(function if function.startswith("<") else plain_name(function))
        or _STANDARD_SOURCES.search(file)
    )

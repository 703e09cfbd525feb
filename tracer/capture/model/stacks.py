"""Named call stacks."""

import enum
from dataclasses import dataclass

from tracer.capture.model.choice import Choice

SIGNAL_FRAME = "<signal handler called>"
# The module of an address that holds no code.
NOT_CODE = "[not code]"
# The module of code that is in no file.
ANONYMOUS_CODE = "[anonymous code]"


class Language(Choice):
    """What kind of code a frame is in."""

    NATIVE = enum.auto()
    GO = enum.auto()
    PYTHON = enum.auto()
    RUBY = enum.auto()
    JIT = enum.auto()
    KERNEL = enum.auto()


@dataclass(frozen=True, slots=True)
class Frame:
    """One call in a stack. An inlined call has a frame of its own."""

    function: str | None
    module: str
    # The address in the module's ELF file. Outside a file, the address.
    offset: int
    file: str | None = None
    line: int | None = None
    inlined: bool = False
    # The name as the linker knows it, and how far into that symbol the address lies.
    symbol: str | None = None
    function_offset: int | None = None
    build_id: str | None = None
    # Whether `offset` is the interrupted instruction itself, and not a return address.
    exact: bool = False
    # Where the module is, as the process sees it.
    folder: str | None = None
    language: Language = Language.NATIVE
    # Whether its debug information says that it returns `void *`, as an allocation function does.
    returns_memory: bool = False

    @property
    def call_offset(self) -> int:
        """An address within the call. The return address may belong to the next line."""
        return self.offset - (not self.exact and self.module != NOT_CODE and self.offset > 0)

    @property
    def path(self) -> str:
        return f"{(self.folder or '').rstrip('/')}/{self.module}"


class Cut(Choice):
    """Why a stack stops short of its thread's first function."""

    TOO_DEEP = "too-deep"
    NO_UNWIND_INFO = "no-unwind-info"
    UNSUPPORTED_UNWIND_INFO = "unsupported-unwind-info"
    UNREADABLE = "unreadable"
    NOT_CODE = "not-code"
    GENERATED_CODE = "generated-code"
    STILL_LOADING = "still-loading"
    DROPPED = "dropped"


@dataclass(frozen=True, slots=True)
class Stack:
    """Frames run from the innermost outward."""

    frames: tuple[Frame, ...]
    cut: Cut | None = None


DROPPED_STACK = Stack((), Cut.DROPPED)

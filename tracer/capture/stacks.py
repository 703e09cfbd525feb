"""Named call stacks."""

import enum
from dataclasses import dataclass

SIGNAL_FRAME = "<signal handler called>"
# The module of an address that holds no code.
NOT_CODE = "[not code]"


@dataclass(frozen=True, slots=True)
class Frame:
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

    @property
    def call_offset(self) -> int:
        """An address within the call. The return address may belong to the next line."""
        return self.offset - (not self.exact and self.module != NOT_CODE and self.offset > 0)

    @property
    def path(self) -> str:
        return f"{(self.folder or '').rstrip('/')}/{self.module}"


class Cut(enum.Enum):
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

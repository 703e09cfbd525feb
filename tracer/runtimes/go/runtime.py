"""The Go runtime in a process: the addresses of its variables, and the names of its frames."""

import contextlib
from collections.abc import Iterator

from tracer.arch.code import shifts_in, words_used_by
from tracer.binary.elf import MalformedElf
from tracer.binary.go_code import find_go_code
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.stacks import Frame, Language
from tracer.process.image.image import LoadedObject

_MAX_FUNCTION_BYTES = 2**14


class UnreadableGo(Exception):
    """A Go heap cannot be read, for the reason in `caveat`."""

    def __init__(self, kind: CaveatKind) -> None:
        super().__init__(kind)
        self.caveat = Caveat(kind)


class GoRuntime:
    """The Go runtime of one process."""

    def __init__(self, program: LoadedObject) -> None:
        self._program = program
        self._frames: dict[int, Frame] = {}
        if not (code := find_go_code(program.elf)):
            raise UnreadableGo(CaveatKind.GO_TOO_OLD)
        self._code = code

    def variables_used_by(self, *functions: str) -> list[int]:
        """A stripped program names no variable, but its code holds their addresses."""
        addresses = [at for each in self._bodies(*functions) for at in words_used_by(*each)]
        return [self._program.bias + at for at in dict.fromkeys(addresses) if at in self._code.data]

    def sizes_indexed_by(self, function: str) -> set[int]:
        """Returns the sizes of the structures that a function may index.

        To index an array of structures, the code shifts by their size.
        """
        return {1 << bits for each in self._bodies(function) for bits in shifts_in(*each)}

    def _bodies(self, *functions: str) -> Iterator[tuple[bytes, int]]:
        for code in filter(None, map(self._code.find, functions)):
            with contextlib.suppress(MalformedElf):
                size = min(len(code), _MAX_FUNCTION_BYTES)
                yield self._program.elf.read_at(code.start, size), code.start

    def frame(self, return_address: int) -> Frame:
        """The runtime records an address for each inlined call too, so each gives one frame."""
        if return_address not in self._frames:
            address = return_address - self._program.bias
            unknown = (None, None, None, False)
            function, file, line, inlined = next(self._code.places(address - 1), unknown)
            self._frames[return_address] = Frame(
                function,
                self._program.mapping.name,
                address,
                file,
                line,
                inlined,
                language=Language.GO,
            )
        return self._frames[return_address]

"""From the unwinder's packed frames to named ones. Each is named once, and then shared."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from tracer.abi import const
from tracer.binary.elf import MalformedElf
from tracer.binary.symbolizer import CodeAddress, ModuleNames, name_addresses
from tracer.capture.model.stacks import SIGNAL_FRAME, Frame, Language
from tracer.recording.stacks.modules import Modules


class FrameNames:
    """The named frames of each packed frame seen so far."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self.known: dict[int, tuple[Frame, ...]] = {}

    def learn(self, frames: Iterable[int]) -> None:
        wanted: dict[ModuleNames, dict[int, CodeAddress]] = defaultdict(dict)
        for frame in frames:
            if frame in self.known:
                continue
            module = self._modules.by_number[frame >> const.FRAME_MODULE_SHIFT]
            offset, exact = frame & const.FRAME_OFFSET_MASK, bool(frame & const.FRAME_EXACT)
            function = SIGNAL_FRAME if frame & const.FRAME_SIGNAL else None
            if module.names and not self._modules.is_overwritten(module):
                with contextlib.suppress(MalformedElf):
                    offset = module.names.elf.code_address(offset)
                    if not function:
                        wanted[module.names][frame] = (offset, exact)
            language = Language.JIT if module.number == const.MODULE_ANONYMOUS else Language.NATIVE
            self.known[frame] = (
                Frame(
                    function,
                    module.name,
                    offset,
                    exact=exact,
                    folder=module.folder,
                    language=language,
                ),
            )
        named = name_addresses({names: list(each.values()) for names, each in wanted.items()})
        for names, each in wanted.items():
            self.known.update(zip(each, named[names], strict=True))

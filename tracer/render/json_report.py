"""Any capture as one JSON document. docs/json.md describes the keys."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from tracer.capture.findings import Capture
from tracer.capture.heap import Holder
from tracer.capture.run import Run
from tracer.capture.stacks import Frame, Stack
from tracer.render.view import View, ranked

VERSION = 1


class _FrameTexts(dict[int, str]):
    """Stacks share their frames, so each is encoded once."""

    def of(self, frames: tuple[Frame, ...]) -> str:
        try:
            return f"[{', '.join(map(self.__getitem__, map(id, frames)))}]"
        except KeyError:
            self.update((id(each), _frame_text(each)) for each in frames if id(each) not in self)
            return self.of(frames)


def json_report(capture: Capture, view: View) -> Iterator[str]:
    """Yields the document in pieces: with many stacks it is far larger than the capture."""
    head = _run(capture.run, "leaks") | {"activity": [asdict(each) for each in capture.activity]}
    return _document(head, "stacks", map(_holder, ranked(capture.holders, view)))


def _document(
    head: dict[str, Any], name: str, findings: Iterable[tuple[dict[str, Any], dict[str, Stack]]]
) -> Iterator[str]:
    texts = _FrameTexts()
    yield f'{json.dumps(head)[:-1]},\n "{name}": ['
    for index, (fields, stacks) in enumerate(findings):
        frames = "".join(f', "{key}": {texts.of(stack.frames)}' for key, stack in stacks.items())
        yield f"{',' if index else ''}\n  {json.dumps(fields)[:-1]}{frames}}}"
    yield "]}\n"


def _run(run: Run, command: str) -> dict[str, Any]:
    return {"version": VERSION, "command": command} | asdict(run)


def _frame_text(frame: Frame) -> str:
    keys = ("function", "module", "offset", "file", "line", "inlined")
    return json.dumps({key: getattr(frame, key) for key in keys})


def _completeness(stack: Stack) -> dict[str, Any]:
    return {"complete": stack.cut is None, "cut": stack.cut and stack.cut.value}


def _holder(holder: Holder) -> tuple[dict[str, Any], dict[str, Stack]]:
    fields = {
        "pid": holder.pid,
        "source": holder.source,
        "bytes": holder.bytes,
        "count": holder.count,
        "lost_bytes": None,
        "lost_count": None,
        "allocated_by": holder.allocated_by,
        **_completeness(holder.stack),
    }
    if holder.blocks:
        fields["blocks"] = [asdict(block) for block in holder.blocks]
    return fields, {"frames": holder.stack}

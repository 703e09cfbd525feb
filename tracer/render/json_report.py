"""Any capture as one JSON document. docs/json.md describes the keys."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from tracer.analysis.diff import Change, Diff
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame
from tracer.render.diff_text import diff_verdict
from tracer.render.findings_json import JsonEntry
from tracer.render.json_members import holder_entry, run_members
from tracer.render.renderers import renderer_of
from tracer.render.view import View

VERSION = 1
_FRAME_KEYS = ("function", "module", "offset", "file", "line", "inlined", "language")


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
    renderer = renderer_of(capture)
    plain, lists = renderer.json(capture, view)
    opening = renderer.report(capture, replace(view, calls=False)).opening
    # In `syscalls`, the table of calls has that key.
    key = "opening" if "summary" in plain else "summary"
    head = {"version": VERSION, "command": capture.command, key: opening} | run_members(capture.run)
    return _document(head | plain, lists)


def json_diff(diff: Diff, more: dict[str, Any] | None = None) -> Iterator[str]:
    old, new = run_members(diff.old), run_members(diff.new)
    head = {
        "version": VERSION,
        "command": "diff",
        "summary": diff_verdict(diff, diff.by_caller()),
        "duration": diff.new.duration,
        "processes": new["processes"],
        "dropped": asdict(diff.old.dropped + diff.new.dropped),
        "old": old | {"bytes": diff.old_bytes},
        "new": new | {"bytes": diff.new_bytes},
        "per": diff.per,
        "bytes_delta": diff.new_bytes - diff.old_bytes,
        "functions": [
            {"function": each.caller.function, "change": size} for each, size in diff.by_caller()
        ],
        "footprints": [asdict(each) for each in diff.footprints],
    }
    changed = (
        each for each in diff.changes if diff.amount(each) or each.old_count != each.new_count
    )
    return _document(head | (more or {}), {"stacks": (_change(diff, each) for each in changed)})


def _change(diff: Diff, change: Change) -> JsonEntry:
    fields, stacks = holder_entry(change.holder)
    fields |= {
        "bytes": change.new_bytes,
        "count": change.new_count,
        "bytes_delta": change.new_bytes - change.old_bytes,
        "count_delta": change.new_count - change.old_count,
    }
    return fields | ({"bytes_per_unit_delta": diff.amount(change)} if diff.per else {}), stacks


def _document(head: dict[str, Any], lists: dict[str, Iterable[JsonEntry]]) -> Iterator[str]:
    texts = _FrameTexts()
    yield json.dumps(head)[:-1]
    for name, entries in lists.items():
        yield f',\n "{name}": ['
        for index, (fields, stacks) in enumerate(entries):
            frames = "".join(
                f', "{key}": {texts.of(stack.frames if stack else ())}'
                for key, stack in stacks.items()
            )
            yield f"{',' if index else ''}\n  {json.dumps(fields)[:-1]}{frames}}}"
        yield "]"
    yield "}\n"


def _frame_text(frame: Frame) -> str:
    return json.dumps({name: getattr(frame, name) for name in _FRAME_KEYS})

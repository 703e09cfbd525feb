"""Any capture as one JSON document. docs/json.md describes the keys."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from tracer.capture.blame import implicated_module
from tracer.capture.calls import Call, CallsCapture, DoubleClose
from tracer.capture.children import Birth, Crash, Fault, ForksCapture, Spin, SpinsCapture
from tracer.capture.diff import Change, Diff
from tracer.capture.findings import COMMANDS, Capture
from tracer.capture.heap import HeapActivity, HeapCapture, Holder
from tracer.capture.rss import RssCapture
from tracer.capture.stacks import Frame, Stack
from tracer.render.view import View, ranked

VERSION = 1

# Plain values, and the stacks that go beside them as lists of frames.
_Entry = tuple[dict[str, Any], dict[str, Stack | None]]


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
    head = {"version": VERSION, "command": COMMANDS[type(capture)]} | asdict(capture.run)
    lists: dict[str, Iterable[_Entry]]
    match capture:
        case HeapCapture():
            head["activity"] = [_activity(each) for each in capture.activity]
            head["sample"] = capture.sample or None
            head["suppressed"] = [asdict(each) for each in capture.suppressed]
            peaks = (each.peak.holders for each in capture.activity if each.peak)
            lists = {
                "stacks": map(_holder, ranked(capture.holders, view)),
                "peak_stacks": (
                    (_pick(h, "pid", "bytes"), {"frames": h.stack}) for each in peaks for h in each
                ),
            }
        case ForksCapture():
            head["families"] = [asdict(each) for each in capture.families]
            lists = {"crashes": map(_crash, capture.crashes), "spins": map(_spin, capture.spins)}
        case SpinsCapture():
            lists = {"spins": map(_spin, capture.spins)}
        case RssCapture():
            head["footprints"] = [
                asdict(each) | {"verdict": each.verdict} for each in capture.footprints
            ]
            lists = {"stacks": map(_holder, ranked(capture.holders, view))}
        case CallsCapture():
            head["summary"] = [asdict(each) for each in capture.totals]
            head["calls_not_kept"] = capture.calls_not_kept
            lists = {
                "double_closes": map(_double_close, capture.double_closes),
                "waiting": map(_call, capture.waiting),
                "calls": map(_call, capture.calls),
            }
    return _document(head, lists)


def json_diff(diff: Diff) -> Iterator[str]:
    runs = (diff.old, diff.new)
    head = {
        "version": VERSION,
        "command": "diff",
        "duration": diff.new.duration,
        "processes": [asdict(each) for each in diff.new.processes],
        "dropped": {
            key: sum(getattr(run.dropped, key) for run in runs) for key in asdict(diff.new.dropped)
        },
        "old": asdict(diff.old) | {"bytes": diff.old_bytes},
        "new": asdict(diff.new) | {"bytes": diff.new_bytes},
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
    return _document(head, {"stacks": (_change(diff, each) for each in changed)})


def _change(diff: Diff, change: Change) -> _Entry:
    fields, stacks = _holder(change.holder)
    fields |= {
        "bytes": change.new_bytes,
        "count": change.new_count,
        "bytes_delta": change.new_bytes - change.old_bytes,
        "count_delta": change.new_count - change.old_count,
    }
    return fields | ({"bytes_per_unit_delta": diff.amount(change)} if diff.per else {}), stacks


def _document(head: dict[str, Any], lists: dict[str, Iterable[_Entry]]) -> Iterator[str]:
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
    return json.dumps(_pick(frame, "function", "module", "offset", "file", "line", "inlined"))


def _completeness(stack: Stack) -> dict[str, Any]:
    return {"complete": stack.cut is None, "cut": stack.cut and stack.cut.value}


def _holder(holder: Holder) -> _Entry:
    fields = {
        "pid": holder.pid,
        "source": holder.source,
        "bytes": holder.bytes,
        "count": holder.count,
        "lost_bytes": holder.lost_bytes,
        "lost_count": holder.lost_count,
        "indirect_bytes": holder.indirect_bytes,
        "verdict": holder.verdict,
        "bytes_per_hour": holder.bytes_per_hour,
        "held_by": holder.held_by,
        "sampled": holder.error_bytes is not None,
        "allocated_by": holder.allocated_by,
        "before_exec": holder.before_exec,
        **_completeness(holder.stack),
    }
    if holder.source == "mmap":
        fields["resident_bytes"] = holder.resident_bytes
    if holder.error_bytes is not None:
        fields["error_bytes"] = holder.error_bytes
    if holder.growth_bytes is not None:
        fields["growth_bytes"] = holder.growth_bytes
    if holder.unproven_count:
        fields |= _pick(holder, "unproven_bytes", "unproven_count")
    if holder.blocks:
        fields["blocks"] = [asdict(block) for block in holder.blocks]
    return fields, {"frames": holder.stack}


def _pick(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _fault(fault: Fault | None) -> dict[str, Any]:
    return {
        "signal": fault and fault.signal,
        "signal_code": fault and fault.code,
        "fault_address": fault and fault.address,
        "fault_access": fault and fault.access,
        "fault_place": fault and fault.place,
        "sender": fault and fault.sender and asdict(fault.sender),
    }


def _birth(birth: Birth) -> dict[str, Any]:
    return _pick(
        birth, "generation", "ordinal", "has_execed", "parent_threads", "seconds_after_fork"
    )


def _crash(crash: Crash) -> _Entry:
    fields = {
        **_pick(crash, "kind", "name", "count", "pids", "roots", "phase", "message"),
        **_fault(crash.fault),
        **_birth(crash.birth),
        **_completeness(crash.stack),
        "implicated": implicated_module(crash.stack),
        **_pick(crash, "raised_again_as", "connections", "healthy_children", "first_unusual_call"),
        "syscalls": crash.calls,
    }
    return fields, {"frames": crash.stack, "fork_frames": crash.birth.fork_stack}


def _spin(spin: Spin) -> _Entry:
    fields = {
        **_pick(spin, "pid", "tid", "name", "kind", "cycle", "per_second", "cpu_share"),
        **_pick(spin, "blocked_signals", "sigterm", "sigterm_is_pending", "found_at", "ended_at"),
        "function": spin.shared and spin.shared.function,
        "waiters": [asdict(each) for each in spin.waiters],
        **_fault(spin.fault),
        **_birth(spin.birth),
        **_completeness(spin.stack),
    }
    return fields, {"frames": spin.stack, "fork_frames": spin.birth.fork_stack}


def _call(call: Call) -> _Entry:
    fields = _pick(call, "time", "pid", "tid", "text", "seconds")
    return (
        (fields | _completeness(call.stack), {"frames": call.stack}) if call.stack else (fields, {})
    )


def _double_close(close: DoubleClose) -> _Entry:
    fields = _pick(close, "pid", "descriptors", "count")
    return fields, {"first_frames": close.first, "second_frames": close.second}


def _activity(activity: HeapActivity) -> dict[str, Any]:
    peak = activity.peak
    return asdict(replace(activity, peak=None)) | {"peak": peak and _pick(peak, "bytes", "time")}

"""The members that each kind of capture has in its JSON document."""

from dataclasses import asdict, replace
from typing import Any

from tracer.analysis.blame import implicated_module
from tracer.analysis.diagnosis import diagnose
from tracer.capture.model.children import Ancestry, Crash, Fault, ForksCapture, Spin, SpinsCapture
from tracer.capture.model.heap import HeapActivity, HeapCapture, Holder, Source
from tracer.capture.model.rss import Footprint, RssCapture
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Stack
from tracer.capture.model.syscalls import Call, CallsCapture, DoubleClose
from tracer.render.caveat_words import describe_caveat
from tracer.render.findings_json import JsonEntry, Members, diagnosis_members, type_text
from tracer.render.view import View, ranked
from tracer.render.words import (
    FAULT_PLACES,
    describe_allocators,
    describe_ending,
    describe_filter,
    describe_root,
    describe_wait,
)


def run_members(run: Run) -> dict[str, Any]:
    notes = [describe_caveat(each) for each in run.notes]
    return asdict(run) | {
        "processes": [
            asdict(each) | {"ending": each.ending and describe_ending(each.ending)}
            for each in run.processes
        ],
        "notes": [*notes, describe_filter(run.filtered)] if run.filtered else notes,
        "gaps": [describe_caveat(each) for each in run.gaps],
    }


def heap_members(capture: HeapCapture, view: View) -> Members:
    plain = {
        "activity": [_activity(each) for each in capture.activity],
        "sample": capture.sample or None,
        "suppressed": [asdict(each) for each in capture.suppressed],
    }
    peaks = (holder for each in capture.activity if each.peak for holder in each.peak.holders)
    judged, findings = diagnosis_members(diagnose(capture))
    return judged | plain, findings | {
        "stacks": map(holder_entry, ranked(capture.holders, view)),
        "peak_stacks": ((_pick(each, "pid", "bytes"), {"frames": each.stack}) for each in peaks),
    }


def forks_members(capture: ForksCapture, view: View) -> Members:
    plain = {"families": [asdict(each) for each in capture.families]}
    return plain, {"crashes": map(_crash, capture.crashes), "spins": map(_spin, capture.spins)}


def spins_members(capture: SpinsCapture, view: View) -> Members:
    return {}, {"spins": map(_spin, capture.spins)}


def rss_members(capture: RssCapture, view: View) -> Members:
    footprints = [_without_account(each) | {"verdict": each.verdict} for each in capture.footprints]
    judged, findings = diagnosis_members(diagnose(capture))
    stacks = map(holder_entry, ranked(capture.holders, view))
    return judged | {"footprints": footprints}, findings | {"stacks": stacks}


def calls_members(capture: CallsCapture, view: View) -> Members:
    plain = {
        "summary": [asdict(each) for each in capture.totals],
        "calls_not_kept": capture.calls_not_kept,
    }
    return plain, {
        "double_closes": map(_double_close, capture.double_closes),
        "waiting": map(_call, capture.waiting),
        "calls": map(_call, capture.calls),
    }


def _completeness(stack: Stack) -> dict[str, Any]:
    return {"complete": stack.cut is None, "cut": stack.cut and stack.cut.value}


def holder_entry(holder: Holder) -> JsonEntry:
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
        "is_growing": holder.keeps_more,
        "lost_bytes_per_hour": holder.lost_per_hour,
        "replaced_bytes": holder.replaced_bytes,
        "type": type_text(holder.type),
        "held_by": holder.held_by and describe_root(holder.held_by),
        "sampled": holder.error_bytes is not None,
        "allocated_by": holder.allocated_by,
        "before_exec": holder.before_exec,
        **_completeness(holder.stack),
    }
    if holder.source == Source.MMAP:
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


def _without_account(source: Footprint | HeapActivity) -> dict[str, Any]:
    members = asdict(replace(source, account=None))
    del members["account"]
    return members


def _pick(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _fault(fault: Fault | None) -> dict[str, Any]:
    return {
        "signal": fault and fault.signal,
        "signal_code": fault and fault.code,
        "fault_address": fault and fault.address,
        "fault_access": fault and fault.access,
        "fault_place": fault and fault.place and FAULT_PLACES[fault.place],
        "sender": fault and fault.sender and asdict(fault.sender),
    }


def _ancestry(ancestry: Ancestry) -> dict[str, Any]:
    return _pick(
        ancestry, "generation", "ordinal", "has_execed", "parent_threads", "seconds_after_fork"
    )


def _crash(crash: Crash) -> JsonEntry:
    fields = {
        **_pick(crash, "kind", "name", "count", "pids", "roots", "phase", "message"),
        **_fault(crash.fault),
        **_ancestry(crash.ancestry),
        **_completeness(crash.stack),
        "implicated": implicated_module(crash.stack),
        **_pick(crash, "raised_again_as", "connections", "healthy_children", "first_unusual_call"),
        "syscalls": crash.calls,
    }
    return fields, {"frames": crash.stack, "fork_frames": crash.ancestry.fork_stack}


def _spin(spin: Spin) -> JsonEntry:
    fields = {
        **_pick(spin, "pid", "tid", "name", "kind", "cycle", "per_second", "cpu_share"),
        **_pick(spin, "blocked_signals", "sigterm", "sigterm_is_pending", "found_at", "ended_at"),
        "function": spin.shared and spin.shared.function,
        "waiters": [
            _pick(each, "pid", "name") | {"how": describe_wait(each)} for each in spin.waiters
        ],
        **_fault(spin.fault),
        **_ancestry(spin.ancestry),
        **_completeness(spin.stack),
    }
    return fields, {"frames": spin.stack, "fork_frames": spin.ancestry.fork_stack}


def _call(call: Call) -> JsonEntry:
    fields = _pick(call, "time", "pid", "tid", "text", "seconds")
    return (
        (fields | _completeness(call.stack), {"frames": call.stack}) if call.stack else (fields, {})
    )


def _double_close(close: DoubleClose) -> JsonEntry:
    fields = _pick(close, "pid", "descriptors", "count")
    return fields, {"first_frames": close.first, "second_frames": close.second}


def _activity(activity: HeapActivity) -> dict[str, Any]:
    peak, scan = activity.peak, activity.scan
    members = _without_account(replace(activity, peak=None))
    del members["allocators"]
    return members | {
        "allocator": describe_allocators(activity.allocators),
        "peak": peak and _pick(peak, "bytes", "time"),
        "scan": scan and asdict(scan) | {"doubts": [describe_caveat(each) for each in scan.doubts]},
        "not_scanned": activity.not_scanned and describe_caveat(activity.not_scanned),
        "go_problem": activity.go_problem and describe_caveat(activity.go_problem),
        "unseen": [describe_caveat(each) for each in activity.unseen],
    }

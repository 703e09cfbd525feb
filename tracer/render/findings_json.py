"""Findings and accounts as JSON, for `leaks`, `rss` and `heap` alike."""

from collections.abc import Iterable
from typing import Any

from tracer.analysis.diagnosis import Diagnosis
from tracer.analysis.finding import Cause, Finding
from tracer.capture.model.account import Account, PartKind
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.stacks import Stack

# Plain values, and the stacks that go beside them as lists of frames.
JsonEntry = tuple[dict[str, Any], dict[str, Stack | None]]
# Plain members, and the long lists that are written one entry at a time.
Members = tuple[dict[str, Any], dict[str, Iterable[JsonEntry]]]


def finding_entry(finding: Finding) -> JsonEntry:
    names = ("cause", "pid", "bytes", "count", "bytes_per_hour", "is_cycle", "address", "part")
    fields = {name: getattr(finding, name) for name in names}
    managed = finding.account and finding.cause == Cause.RUNTIME and finding.account.managed
    return fields | {
        "function": finding.caller and finding.caller.function,
        "type": type_text(finding.type),
        "size": (finding.type and finding.type.size) or None,
        "held_by": finding.held_by and finding.held_by.name,
        "earlier_bytes": finding.bytes if finding.is_old else finding.earlier_bytes,
        "pids": sorted((finding.pid, *finding.other_pids)),
        "runtime": managed.kind if managed else None,
    }, {"frames": finding.stack}


def account_members(pid: int, last: Account, first: Account | None = None) -> dict[str, Any]:
    """With no `first`, each change is null."""
    swap = last.bytes_of(PartKind.SWAP)
    parts = [
        {"kind": kind, "bytes": size, "change": first and size - first.bytes_of(kind)}
        for kind in PartKind
        if (size := last.bytes_of(kind)) or (first and first.bytes_of(kind))
    ]
    return {"pid": pid, "rss": last.total - swap, "swap": swap, "parts": parts}


def diagnosis_members(diagnosis: Diagnosis) -> Members:
    accounts = [
        account_members(each.pid, each.account.last, each.account.first)
        for each in diagnosis.subjects
        if each.account
    ]
    plain = {"is_judged": diagnosis.is_judged, "accounts": accounts}
    return plain, {"findings": map(finding_entry, diagnosis.findings)}


def type_text(kind: BlockType | None) -> str | None:
    return str(kind) if kind and kind.is_known else None

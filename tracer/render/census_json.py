"""A census as JSON, and as a profile."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tracer.analysis.census import Total, by_holder, by_type, census_findings, groups_by_pid
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.census import Census, CensusCapture, Fate, Group
from tracer.capture.model.heap import Root
from tracer.render.caveat_words import describe_caveat
from tracer.render.findings_json import Members, account_members, finding_entry, type_text
from tracer.render.profile import Profile, Weighted
from tracer.render.view import View
from tracer.render.words import describe_allocators


def census_members(capture: CensusCapture, view: View) -> Members:
    groups = groups_by_pid(capture)
    return {
        "accounts": [
            account_members(each.pid, each.account)
            | {"mappings": list(map(asdict, each.account.mappings))}
            for each in capture.censuses
        ],
        "heaps": [_heap(each, groups[each.pid]) for each in capture.censuses],
        "suppressed": [asdict(each) for each in capture.suppressed],
    }, {"findings": map(finding_entry, census_findings(capture))}


def census_profile(capture: CensusCapture) -> Profile:
    stacks = [
        Weighted(each.stack.frames, each.bytes, each.count, each.bytes * (each.fate == Fate.LOST))
        for each in capture.groups
    ]
    return Profile("bytes", stacks)


def _heap(census: Census, groups: Sequence[Group]) -> dict[str, Any]:
    walk, scan = census.walk, census.scan
    names = ("used_bytes", "used_count", "free_bytes", "cached_bytes", "trimmable_bytes")
    return {
        "pid": census.pid,
        "allocator": describe_allocators(census.allocators) or None,
        **{name: walk and getattr(walk, name) for name in names},
        **_lost(Total(None, groups), census),
        "arenas": [asdict(each) for each in walk.arenas] if walk else [],
        "scan": scan and asdict(scan) | {"doubts": list(map(describe_caveat, scan.doubts))},
        "not_scanned": census.not_scanned and describe_caveat(census.not_scanned),
        "missing": list(map(describe_caveat, census.missing)),
        "groups": [
            _group(each) | _lost(each, census) | {"payload": each.groups[0].payload}
            for each in by_type(groups)
        ],
        "holders": list(map(_holder, by_holder(groups))),
    }


def _lost(total: Total[Any], census: Census) -> dict[str, int | None]:
    lost, unproven = total.of(Fate.LOST), total.of(Fate.UNPROVEN)
    is_known = census.scan and (lost.count or not unproven.count)
    return {
        "lost_bytes": lost.bytes if is_known else None,
        "lost_count": lost.count if is_known else None,
        "unproven_bytes": unproven.bytes,
        "unproven_count": unproven.count,
    }


def _group(total: Total[BlockType]) -> dict[str, Any]:
    return {
        "type": type_text(total.key),
        "size": total.usual_size,
        "bytes": total.bytes,
        "count": total.count,
        "resident_bytes": total.resident,
    }


def _holder(total: Total[Root]) -> dict[str, Any]:
    retained, shared = total.of(Fate.RETAINED), total.of(Fate.SHARED)
    largest = max(total.groups, key=lambda each: each.resident)
    return {
        "name": total.key.name,
        "kind": total.key.kind,
        "module": total.key.module or None,
        "retained_bytes": retained.bytes,
        "retained_count": retained.count,
        "shared_bytes": shared.bytes,
        "shared_count": shared.count,
        "groups": list(map(_group, by_type(total.groups))),
        "path": list(map(str, (*largest.path, largest.type))),
    }

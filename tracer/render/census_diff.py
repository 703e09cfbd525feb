"""The report of `diff` for two censuses."""

from typing import Any

from tracer.analysis.census_diff import CensusDiff, GroupChange
from tracer.capture.model.census import Fate
from tracer.render.census_words import blocks_of, type_name
from tracer.render.diff_text import describe_change, describe_total
from tracer.render.findings_json import type_text
from tracer.render.run_facts import qualifier_of, subject_of
from tracer.render.sections import Facts, Report, Section, Table
from tracer.render.text import clip, join_words
from tracer.render.view import View
from tracer.units import format_size

# A second holder is named if it has this much of the change.
_NOTABLE_SHARE = 0.2


def census_diff_report(diff: CensusDiff, view: View) -> Report:
    whole = diff.whole
    sides = (("Old", whole.old, whole.old_bytes), ("New", whole.new, whole.new_bytes))
    sections: list[Section] = [
        Facts(
            [
                (label, f"{format_size(size)} of blocks in {subject_of(run)}")
                for label, run, size in sides
            ]
        )
    ]
    for title, changes in (("type", diff.types), ("kept by", diff.holders)):
        rows = [
            (
                describe_change(whole, diff.amount(each)),
                f"{diff.number(each):+,.{2 * bool(whole.per)}f}",
                type_name(each.type) if each.type else clip(each.holder or "", 70),
            )
            for each in changes[: view.top]
            if diff.amount(each)
        ]
        sections += [Table([("change", "blocks", title), *rows], ">><")] * bool(rows)
    advice = "`sudo memtrace leaks -p PID` shows which code allocates those."
    advice = advice if whole.total > 0 else "there is no regression to look for."
    return Report(_verdict(diff), sections, advice, qualifier_of(whole.old, whole.new))


def census_diff_members(diff: CensusDiff) -> dict[str, Any]:
    def entries(changes: list[GroupChange]) -> list[dict[str, Any]]:
        return [
            (
                {"type": type_text(each.type), "size": each.type.size or None}
                if each.type
                else {"name": each.holder}
            )
            | {
                "bytes": each.new_bytes,
                "count": each.new_count,
                "bytes_delta": each.new_bytes - each.old_bytes,
                "count_delta": each.new_count - each.old_count,
            }
            | (
                {
                    "bytes_per_unit_delta": diff.amount(each),
                    "count_per_unit_delta": diff.number(each),
                }
                if diff.whole.per
                else {}
            )
            for each in changes
            if diff.amount(each) or diff.number(each)
        ]

    return {
        "summary": _verdict(diff),
        "groups": entries(diff.types),
        "holders": entries(diff.holders),
    }


def _verdict(diff: CensusDiff) -> str:
    total = diff.whole.total
    if not total:
        has_moved = any(map(diff.amount, diff.pairs))
        return "Both hold the same amount" + (
            ", in different places." if has_moved else ": nothing changed."
        )
    leaders = [each for each in diff.holders if diff.amount(each) * total > 0]
    notable = [each for each in leaders[1:2] if diff.amount(each) / total >= _NOTABLE_SHARE]
    clauses = [_clause(diff, each.holder) for each in (*leaders[:1], *notable)]
    return f"{describe_total(diff.whole)}: {'; and '.join(clauses)}."


def _clause(diff: CensusDiff, holder: str | None) -> str:
    """Names the type that changed the most under this holder, and the class that did."""
    total = diff.whole.total
    own = [each for each in diff.pairs if each.holder == holder and diff.amount(each) * total > 0]
    classes = [each for each in own if each.type and each.type.is_object]
    phrases = []
    for each in dict.fromkeys((*classes[:1], *own[:1])):
        assert each.type
        if diff.number(each) * total > 0:
            number, _, rest = blocks_of(each.type, abs(diff.number(each))).partition(" ")
            phrases.append(f"{number} {'more' if total > 0 else 'fewer'} {rest}")
        else:
            phrases.append(f"{'larger' if total > 0 else 'smaller'} blocks of {each.type}")
    return join_words(phrases) + (", lost" if holder == f"[{Fate.LOST}]" else f", kept by {holder}")

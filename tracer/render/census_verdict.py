"""The opening of a census's report, and its next step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.analysis.census import Total, by_holder, by_loss
from tracer.analysis.finding import is_fragmented
from tracer.capture.model.account import DamageKind, PartKind
from tracer.capture.model.caveats import CaveatKind
from tracer.capture.model.census import Census, CensusCapture, Fate, Group
from tracer.capture.model.heap import RootKind
from tracer.render.caveat_words import describe_caveat
from tracer.render.census_words import PARTS, describe_holder, mostly, trimming, with_parts
from tracer.units import format_size

# One holder is named for the blocks in use if it keeps this much of them.
_LEADING_SHARE = 0.3
# Beside the first, a cause is mentioned if it is this much of the process.
_NOTABLE_SHARE = 0.2
_DAMAGE = {DamageKind.SIZE: "the size of a block", DamageKind.FREE_LIST: "a free block's link"}
_WHO_TOUCHES = "`sudo memtrace rss --stacks -p {pid}` shows which code touches new memory."
_PAUSE = "run it again with --pause, which stops the process while it is read."
_WHO_ALLOCATES = "`sudo memtrace leaks -p {pid}` shows which code allocates"


@dataclass(frozen=True)
class Explanation:
    """What some of a process's memory is, as a clause, and what to do about that."""

    resident: int
    clause: str
    advice: str
    is_fault: bool = False


def explain(census: Census, groups: Sequence[Group]) -> list[Explanation]:
    """Returns the largest first."""
    found = [*_losses(census, groups), *_kept(census, groups), *_other_parts(census)]
    return sorted(found, key=lambda each: -each.resident)


def verdict(capture: CensusCapture, census: Census, groups: Sequence[Group]) -> tuple[str, str]:
    """Returns the opening and the next step."""
    process, total = capture.run.process(census.pid), census.account.total
    first, *others = explain(census, groups) or [Explanation(0, "", "take another core.")]
    subject = f"The core of {process}" if census.is_core else str(process)
    swap = census.account.bytes_of(PartKind.SWAP)
    holds = f"{subject} holds {format_size(total)}" + " with its swap" * bool(swap)
    sentences = [f"{holds}, and {first.clause}" if first.clause else holds]
    sentences += (
        each.clause for each in others if each.is_fault or each.resident >= _NOTABLE_SHARE * total
    )
    if census.not_scanned:
        sentences.append(
            f"it was not searched for lost blocks, because {describe_caveat(census.not_scanned)}"
        )
    elif census.scan and not any(each.fate in (Fate.LOST, Fate.UNPROVEN) for each in groups):
        other, provably = (
            " other" * bool(capture.suppressed),
            " provably" * census.scan.is_lower_bound,
        )
        sentences.append(f"no{other} block{' of glibc' * bool(census.missing)} is{provably} lost")
    missing = [
        text for text in map(describe_caveat, census.missing) if text not in " ".join(sentences)
    ]
    sentences = [sentences[0], *map(_capitalised, (*sentences[1:], *missing))]
    advice = next(
        (each for each in (first, *others) if each.is_fault and each.resident >= total // 100),
        first,
    ).advice
    if damage := census.walk.damage if census.walk else ():
        where = f"{_DAMAGE[damage[0].kind]} at {damage[0].address:#x} has been overwritten"
        sentences.insert(0, f"The heap of {process} is corrupt: {where}")
        advice = (
            "run it under valgrind or AddressSanitizer, which stop at the write that does this."
        )
    pid = "PID" if census.is_core else census.pid
    return "".join(f"{each}. " for each in sentences).rstrip(), advice.replace("{pid}", str(pid))


def _capitalised(clause: str) -> str:
    return clause if clause.startswith("glibc") else clause[:1].upper() + clause[1:]


def _amount(total: Total[Any]) -> str:
    """What was allocated and never touched is not among what the process holds."""
    if total.resident >= 0.9 * total.bytes:
        return f"{format_size(total.resident)} of it"
    return f"{format_size(total.resident)} of it ({format_size(total.bytes)} allocated)"


def _losses(census: Census, groups: Sequence[Group]) -> Iterator[Explanation]:
    for fate in (Fate.LOST, Fate.UNPROVEN):
        if not (losses := by_loss(groups, fate)):
            continue
        whole = Total(None, groups).of(fate)
        what = with_parts(losses[0])
        if len(losses) > 1:
            what = (
                f"{'mostly' if 2 * losses[0].resident > whole.resident else 'among others'} {what}"
            )
        if fate == Fate.LOST:
            clause, advice = (
                f"{_amount(whole)} is lost: {what}",
                f"{_WHO_ALLOCATES} those, if it loses more.",
            )
        else:
            doubts = census.scan.doubts[:1] if census.scan else ()
            clause = (
                f"no pointer was found to {_amount(whole)}: {what}. That is not called lost, "
                f"because {describe_caveat(*doubts)}"
            )
            advice = (
                "take a whole core."
                if census.is_core
                else "run it again, with sudo if you did not."
            )
        yield Explanation(whole.resident, clause, advice, is_fault=True)


def _kept(census: Census, groups: Sequence[Group]) -> Iterator[Explanation]:
    kept = Total(None, groups).of(Fate.RETAINED, Fate.SHARED, Fate.UNKNOWN)
    if not kept.groups:
        return
    advice = "save this with -w, take another later, and see with `memtrace diff` what has grown."
    holders = by_holder(kept.groups)
    leaders = [each for each in holders[:2] if each.resident >= _LEADING_SHARE * kept.resident]
    for each in leaders:
        if each.key.kind == RootKind.CHANGING:
            where = "blocks that came and went while it was read"
            clause = f"{_amount(each)} is in {where}: {mostly(each.groups)}"
            yield Explanation(each.resident, clause, _PAUSE)
            continue
        is_shared = 2 * each.of(Fate.SHARED).resident > each.resident
        who = describe_holder(each.key) + ", with other holders," * is_shared
        yield Explanation(
            each.resident, f"{who} keeps {_amount(each)}: {mostly(each.groups)}", advice
        )
    if not leaders:
        where = "blocks that many holders keep" if holders else "blocks"
        clause = f"{_amount(kept)} is in {where}: {mostly(kept.groups)}"
        yield Explanation(kept.resident, clause, advice)


def _other_parts(census: Census) -> Iterator[Explanation]:
    for part in census.account.parts:
        size = format_size(part.bytes)
        if part.kind == PartKind.FREE and census.walk:
            clause = f"{size} of it is free, which glibc has not returned"
            advice = trimming(census.walk, part.bytes)
            yield Explanation(part.bytes, clause, advice, is_fragmented(census.account))
        elif part.kind != PartKind.SWAP and (part.kind != PartKind.USED or census.not_scanned):
            what, advice = _describe_part(census, part.kind)
            yield Explanation(part.bytes, f"{size} of it is {what}", advice)


def _describe_part(census: Census, kind: PartKind) -> tuple[str, str]:
    """Also returns the next step."""
    missing = {each.kind for each in census.missing}
    who_allocates = f"{_WHO_ALLOCATES} what it holds."
    if kind == PartKind.FILES:
        return PARTS[kind], "nothing. The kernel can drop those pages, and shares them."
    if kind != PartKind.ANONYMOUS:
        return PARTS[kind], who_allocates if CaveatKind.GO_HEAP in missing else _WHO_TOUCHES
    if census.not_scanned or missing - {CaveatKind.OTHER_ALLOCATOR, CaveatKind.GO_HEAP}:
        is_moving = census.scan and not census.scan.is_exact
        return "anonymous memory that was not walked", _PAUSE if is_moving else who_allocates
    return "anonymous memory outside glibc's heap", who_allocates if missing else _WHO_TOUCHES

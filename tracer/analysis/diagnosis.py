"""The findings of a trace by `leaks` or `rss`, ranked by how much of the change they explain."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tracer.analysis.accounting import GO_HEAP, INTERPRETERS, is_managed, least_growth, part_of
from tracer.analysis.callers import blamed_frame, site_key
from tracer.analysis.finding import Cause, Finding, is_fragmented
from tracer.analysis.stack_findings import growing_findings, lost_findings, matters
from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT
from tracer.capture.model.account import Account, AccountChange, AccountPart, Growth, PartKind
from tracer.capture.model.heap import HeapCapture, Holder, Source
from tracer.capture.model.rss import Footprint, RssCapture
from tracer.capture.model.run import Run

# What was there before the trace ranks at this share of its size.
_WEIGHT_OF_OLD = 0.01
# Free memory that piles up is a finding from this size, if it is this much of the growth.
_LEAST_NEW_FREE, _LEAST_FREE_SHARE = 2**22, 0.4
_MOST_BURST = 3
_PRIVATE_PARTS = [each for each in PartKind if each not in (PartKind.SHARED, PartKind.FILES)]


@dataclass(frozen=True)
class Subject:
    """One process, from one exec to the next, with all the evidence about it."""

    pid: int
    holders: Sequence[Holder]
    account: AccountChange | None
    # For how long it was watched.
    seconds: float
    has_ended: bool
    # Whether it did something that the probes did not see.
    has_unseen: bool = False

    @property
    def is_judged(self) -> bool:
        return self.seconds >= LEAST_SECONDS_FOR_VERDICT


@dataclass(frozen=True)
class Diagnosis:
    """All that a report of `leaks` or `rss` concludes."""

    subjects: Sequence[Subject]
    findings: Sequence[Finding]
    # Stacks that keep growing, by too little to matter. The largest comes first.
    slight: Sequence[Finding]

    @property
    def is_judged(self) -> bool:
        """Whether the trace was long enough to tell growth."""
        return any(each.is_judged for each in self.subjects)


def diagnose(capture: HeapCapture | RssCapture) -> Diagnosis:
    subjects = list(_subjects(capture))
    found, slight = list[Finding](), list[Finding]()
    for each in subjects:
        account = each.account
        private = account.last.private if account else 0
        found += lost_findings(each.holders, private)
        whole = (
            list(_account_findings(each, account)) if account and not capture.run.filtered else []
        )
        for finding in _growing(each):
            if shared := next((e for e in whole if _maps_shared(finding, e)), None):
                whole[whole.index(shared)] = replace(
                    shared, holders=finding.holders, caller=finding.caller
                )
            elif not any(_serves(finding, other) for other in whole):
                (found if matters(finding, private) else slight).append(
                    replace(finding, account=account)
                )
        found += whole
    ranked = sorted(_across_processes(capture.run, found), key=lambda each: -_weight(each))
    return Diagnosis(subjects, ranked, sorted(slight, key=lambda each: -each.bytes))


def _subjects(capture: HeapCapture | RssCapture) -> Iterator[Subject]:
    holders: dict[Hashable, list[Holder]] = defaultdict(list)
    if isinstance(capture, RssCapture):
        for holder in capture.holders:
            holders[holder.pid, bool(holder.before_exec)].append(holder)
        for each in capture.footprints:
            own, seconds = (
                holders.pop((each.pid, each.has_execed), []),
                each.times[-1] - each.times[0],
            )
            account = each.account or _account_of_footprint(each)
            yield Subject(each.pid, own, account, seconds, each.has_exited or each.has_execed)
        return
    for holder in (*capture.holders, *capture.untraced):
        holders[holder.pid, holder.before_exec].append(holder)
    for activity in capture.activity:
        start = activity.history[0].time if activity.history else 0
        yield Subject(
            activity.pid,
            holders[activity.pid, activity.before_exec],
            activity.account,
            (capture.run.duration if activity.ended_at is None else activity.ended_at) - start
            if capture.run.host.name
            else 0,
            activity.ended_at is not None,
            bool(activity.unseen),
        )


def _account_of_footprint(footprint: Footprint) -> AccountChange:
    """Makes up for an older capture, which has only its RSS."""
    first, last = (Account((AccountPart(PartKind.ANONYMOUS, footprint.rss[at]),)) for at in (0, -1))
    growth = Growth(last.total - first.total, footprint.is_growing, footprint.bytes_per_hour)
    shown = growth if footprint.is_growing or growth.bytes >= least_growth(first.total) else None
    return AccountChange(first, last, shown, shown)


def _growing(subject: Subject) -> Iterator[Finding]:
    account = subject.account
    managed, growth = (account.managed, account.private) if account else (None, None)
    own = [each for each in subject.holders if not is_managed(each, managed)]
    for finding in (_sustained(each, subject.seconds, growth) for each in growing_findings(own)):
        if finding.holders[0].source != Source.FAULTS or not account:
            yield finding
        # Pages come and go, so only the account tells whether they add up to anything.
        elif growth and growth.is_ongoing:
            size = min(finding.bytes, growth.bytes)
            rate = min(finding.bytes_per_hour or 0, growth.bytes_per_hour or 0) or None
            yield replace(finding, bytes=size, change=size, bytes_per_hour=rate)


def _sustained(finding: Finding, seconds: float, growth: Growth | None) -> Finding:
    """Leaves out a warm-up, and the room that a buffer has gained ahead of its use."""
    if not (rate := finding.bytes_per_hour):
        return finding
    if finding.holders[0].untouched_bytes and growth and growth.bytes_per_hour:
        rate = min(rate, growth.bytes_per_hour)
    size = round(rate * seconds / 3600)
    if finding.bytes <= _MOST_BURST * size:
        return replace(finding, bytes_per_hour=rate)
    count = max(1, (finding.count or 0) * size // finding.bytes)
    return replace(finding, bytes=size, change=size, count=count, bytes_per_hour=rate)


def _maps_shared(finding: Finding, other: Finding) -> bool:
    """Whether these are the mappings that the account has as shared memory."""
    if other.cause != Cause.SHARED or other.holders or not other.account:
        return False
    is_mapped = finding.holders[0].source == Source.MMAP
    return is_mapped and 2 * other.account.private_change < finding.bytes


def _serves(finding: Finding, other: Finding) -> bool:
    """Whether it is a runtime's record of its heap or its goroutines, and grows with those."""
    managed = other.cause == Cause.RUNTIME and other.account and other.account.managed
    is_runtimes = managed and finding.caller and finding.caller.module == managed.module
    is_runtimes = is_runtimes or (other.part == PartKind.GO_STACKS and not finding.caller)
    return bool(is_runtimes) and finding.bytes < other.bytes


def _account_findings(subject: Subject, account: AccountChange) -> Iterator[Finding]:
    def finding(cause: Cause, growth: Growth, part: PartKind) -> Finding:
        size, rate = growth.bytes, growth.bytes_per_hour
        return Finding(
            cause, subject.pid, size, bytes_per_hour=rate, change=size, account=account, part=part
        )

    if shared := account.shared:
        yield finding(Cause.SHARED, shared, PartKind.SHARED)
    growth = account.unexplained
    # One step is a finding only if it is a sign of an allocator that the probes miss.
    if growth and subject.is_judged and (growth.is_ongoing or subject.has_unseen):
        traced = sum(
            e.added_bytes + (e.lost_bytes or 0) for e in subject.holders if _is_in_heap(e, account)
        )
        part = max(
            (each for each in _PRIVATE_PARTS if each != PartKind.FREE and account.of(each) > 0),
            key=lambda each: account.of(each) - traced * (each == PartKind.USED),
            default=PartKind.ANONYMOUS,
        )
        yield finding(_cause_in(part, account), growth, part)
    if not subject.has_ended and account.walk:
        yield from _fragmentation(subject, account)


def _is_in_heap(holder: Holder, account: AccountChange) -> bool:
    is_new = holder.source in (Source.HEAP, Source.CENSUS) and not holder.is_old
    return is_new and not is_managed(holder, account.managed)


def _cause_in(part: PartKind, account: AccountChange) -> Cause:
    managed = account.managed
    if managed and part in (PartKind.ANONYMOUS, PartKind.SWAP):
        return Cause.RUNTIME
    if managed and part == PartKind.USED and managed.kind in INTERPRETERS:
        return Cause.RUNTIME
    return Cause.GROWING if part in GO_HEAP or has_more_blocks(account, part) else Cause.UNEXPLAINED


def has_more_blocks(account: AccountChange, part: PartKind | None) -> bool:
    """Whether the part grew by new blocks, and not by older ones that are touched only now."""
    return part == PartKind.USED and 2 * account.allocated >= account.of(PartKind.USED)


def _fragmentation(subject: Subject, account: AccountChange) -> Iterator[Finding]:
    change, growth = account.of(PartKind.FREE), account.private
    piles_up = bool(
        growth
        and growth.is_ongoing
        and change >= max(_LEAST_NEW_FREE, _LEAST_FREE_SHARE * growth.bytes)
    )
    if not (piles_up or is_fragmented(account.last)):
        return
    free = account.last.bytes_of(PartKind.FREE)
    pins = sorted((e for e in subject.holders if e.pinned_bytes), key=lambda e: -e.pinned_bytes)
    pins = pins if 2 * sum(each.pinned_bytes for each in pins) >= free else []
    yield Finding(
        Cause.FRAGMENTATION,
        subject.pid,
        free,
        bytes_per_hour=part_of(growth, min(change, growth.bytes)).bytes_per_hour
        if growth and piles_up
        else None,
        change=max(0, change),
        is_old=2 * change < free and not piles_up,
        holders=tuple(pins),
        caller=blamed_frame(pins[0]) if pins else None,
        account=account,
        part=PartKind.FREE,
    )


def _across_processes(run: Run, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Merges the equal findings of a service's workers."""
    names = {each.pid: each.name for each in run.processes}
    equal: dict[Hashable, list[dict[int, Finding]]] = defaultdict(list)
    for each in sorted(findings, key=lambda each: -_weight(each)):
        code = (
            site_key(each.caller) if each.caller else (names.get(each.pid), each.part, _size(each))
        )
        rows = equal[each.cause, code, each.is_old, each.caller and each.caller.module]
        row = next((row for row in rows if each.pid not in row), None)
        if row is None:
            rows.append(row := {})
        row[each.pid] = each
    yield from (_added_up(list(row.values())) for rows in equal.values() for row in rows)


def _size(finding: Finding) -> Hashable:
    """Returns what is known of the blocks of a finding that has no stack."""
    increased = finding.part == PartKind.USED and finding.account and finding.account.increased
    return increased.size if increased else finding.type


def _added_up(members: Sequence[Finding]) -> Finding:
    """What is older than the trace counts once, since workers inherit it from their parent."""
    first = replace(members[0], other_pids=tuple(each.pid for each in members[1:]))
    if len(members) == 1 or (first.is_old and first.cause == Cause.LOST):
        return first
    return replace(
        first,
        bytes=sum(each.bytes for each in members),
        count=first.count and sum(each.count or 0 for each in members),
        bytes_per_hour=sum(each.bytes_per_hour or 0 for each in members) or None,
        change=sum(each.change for each in members),
        holders=tuple(holder for each in members for holder in each.holders),
    )


def _weight(finding: Finding) -> float:
    # Go's heap also grows by garbage, and with no stack nothing says that this is more.
    if finding.part in GO_HEAP:
        return finding.change / 2
    return finding.change + _WEIGHT_OF_OLD * (
        finding.earlier_bytes + finding.bytes * finding.is_old
    )

"""Compares a process's accounts, and finds how much of its growth the stacks leave unexplained."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.analysis.callers import first_own_index
from tracer.analysis.reading import AccountReading
from tracer.analysis.trend import LEAST_STEPS, growth_per_second, level_seconds, per_hour
from tracer.analysis.turnover import Amounts, NewBlocks, replaced_in_pages, replaced_in_walks
from tracer.arrays import Flags, Records, Words
from tracer.capture.model.account import (
    Account,
    AccountChange,
    AccountPart,
    BlocksOfSize,
    Growth,
    ManagedHeap,
    PartKind,
    RuntimeKind,
)
from tracer.capture.model.heap import Holder, Resident, Source
from tracer.capture.model.stacks import ANONYMOUS_CODE

# Growth matters from the first size on, and in a large process from a share of it, up to a limit.
LEAST_GROWTH, _LEAST_SHARE, _ALWAYS_MATTERS = 2**17, 0.02, 2**22
_LARGE_GROWTH, _LARGE_SHARE = 2**23, 0.05
_LEAST_UNEXPLAINED_SHARE = 0.25
# A block takes a header under glibc. Other allocators round it up to a class of sizes.
_BYTES_BESIDE_A_BLOCK, _ROUNDING = 16, 1.15
# With more turnover than this, the difference of two walks is mostly noise.
_MOSTLY_REPLACED, _NEARLY_ALL_REPLACED = 0.5, 0.9
GO_HEAP = (PartKind.GO_LIVE, PartKind.GO_IDLE)
# These take their larger objects from malloc. The other runtimes use that for other things.
INTERPRETERS = (RuntimeKind.PYTHON, RuntimeKind.RUBY)
_IN_ANONYMOUS = {PartKind.USED, PartKind.FREE}


@dataclass(frozen=True)
class AccountHistory:
    """What is known of one address space as a whole."""

    # Seconds into the trace, and the kernel's figures then. There is at least one.
    times: Sequence[float]
    residents: Sequence[Resident]
    first: AccountReading | None = None
    last: AccountReading | None = None
    # Whether it began during the trace, with nothing.
    is_new: bool = False
    # How many blocks from before the trace were freed, where the probes can tell.
    old_frees: int | None = None

    @functools.cached_property
    def private(self) -> Growth | None:
        sizes = [each.private for each in self.residents]
        return self._growth(sizes, least_growth(sizes[0]))

    @property
    def is_growing(self) -> bool:
        return bool(self.private and self.private.is_ongoing)

    @property
    def private_change(self) -> int:
        return self.residents[-1].private - self.residents[0].private

    @property
    def last_rise(self) -> int:
        """About how much it may have grown since the last sample."""
        return 2 * max(0, self.residents[-1].private - self.residents[-2:][0].private)

    def turnover(self, new: NewBlocks) -> tuple[Amounts, Flags]:
        """Returns the share of each stack that replaced older blocks, and whether it may grow."""
        first, last = self.first, self.last
        shares, most = np.zeros(new.groups), _MOSTLY_REPLACED
        if self.is_new or self.old_frees == 0 or not len(new.sizes):
            pass
        elif first and last and first.is_whole and last.is_whole and _are_in(last, new.addresses):
            shares, most = replaced_in_walks(new, first.sizes, last.sizes), _NEARLY_ALL_REPLACED
        else:
            frees = np.inf if self.old_frees is None else self.old_frees
            pages = first.pages if first else None
            shares = replaced_in_pages(new, pages, self.private_change, frees)
        return shares, (shares < most) | ((shares < 1) & self.is_growing)

    @functools.cached_property
    def change(self) -> AccountChange:
        first, last, private = self.first, self.last, self.private
        change = AccountChange(
            *self._accounts(),
            private,
            shared=self._shared(),
            managed=next((each.managed for each in (last, first) if each), None),
        )
        if not (last and last.walk):
            return change
        pinning, pinned = last.pinned
        before = first.sizes if first and first.walk else last.sizes[:0]
        return replace(
            change,
            walk=last.walk,
            allocated=int(last.sizes.sum()) - int(before.sum()),
            increased=_increased(before, last.sizes),
            pinning=_pinning(last.sizes[pinning], pinned),
        )

    def _accounts(self) -> tuple[Account, Account]:
        first, last = self.first, self.last
        if not (last and (first or self.is_new)):
            return _coarse(self.residents[0]), _coarse(self.residents[-1])
        start = Account(()) if self.is_new or not first else first.account
        if last.is_detailed and (not first or first.is_detailed):
            return Account(start.parts), Account(last.account.parts)
        return _without_heap(start), _without_heap(last.account)

    def _shared(self) -> Growth | None:
        """To touch a segment is no growth, so the address space must grow too."""
        least = least_growth(self.residents[0].rss)
        touched = self._growth([each.shared for each in self.residents], least)
        mapped = self._growth([each.mapped - each.private for each in self.residents], least)
        if touched and mapped and touched.is_ongoing and mapped.is_ongoing:
            return min(touched, mapped, key=lambda each: each.bytes)
        return None

    def _growth(self, series: Sequence[int], least: int) -> Growth | None:
        times, sizes = self.times, np.array(series, np.int64)
        if (rise := int(sizes[-1] - sizes[0])) < least:
            return None
        # A managed heap takes few steps, and large ones.
        is_large = rise >= max(_LARGE_GROWTH, _LARGE_SHARE * sizes[0])
        rate = float(growth_per_second(times, sizes[None], 2 if is_large else LEAST_STEPS)[0])
        if (sustained := round(rate * (times[-1] - times[0]))) < least:
            return Growth(rise, level_seconds=level_seconds(times, sizes))
        # Much more than that is a program's start, or one large step.
        return Growth(rise if rise <= 2 * sustained else sustained, True, per_hour(rate, times))


def least_growth(size: int) -> int:
    return max(LEAST_GROWTH, min(_ALWAYS_MATTERS, round(_LEAST_SHARE * size)))


def explain(
    history: AccountHistory, holders: Sequence[Holder], young_bytes: int = 0
) -> tuple[AccountChange, list[Holder]]:
    """Returns the change with what the holders leave unexplained, and the holders.

    One that looks steady, and yet holds the process's growth, is growing: a pool that is mapped
    once and then filled, or a Go stack whose profile lags behind.
    """
    change, holders = history.change, list(holders)
    if not (private := change.private):
        return change, holders
    own = [each for each in holders if not each.is_old and not is_managed(each, change.managed)]
    elsewhere = young_bytes + max(0, change.of(PartKind.FREE))
    if any(each.source == Source.GO and each.keeps_more for each in own):
        elsewhere += max(0, change.of(*GO_HEAP, PartKind.GO_RUNTIME))
    rounding = 1 if change.walk else _ROUNDING
    at_fault = [each for each in own if each.keeps_more or each.lost_count]
    rest = private.bytes - elsewhere - _taken(at_fault, rounding)
    least = max(least_growth(change.first.private), _LEAST_UNEXPLAINED_SHARE * private.bytes)
    if rest < least:
        return change, holders
    unheld = min(rest, history.private_change - elsewhere - _taken(own, rounding))
    others = (each for each in own if not (each.keeps_more or each.lost_count))
    best = max(others, key=lambda each: each.added_bytes, default=None)
    # A launched program's stacks also hold all that it took to start.
    is_held = unheld < least and not history.is_new
    if private.is_ongoing and best and _may_hold(best, rest, is_held=is_held):
        rate = part_of(private, min(rest, best.added_bytes)).bytes_per_hour
        grown = replace(best, is_growing=True, bytes_per_hour=rate)
        return change, [grown if each is best else each for each in holders]
    return replace(
        change, unexplained=part_of(private, unheld) if unheld >= least else None
    ), holders


def is_managed(holder: Holder, managed: ManagedHeap | None) -> bool:
    """Whether it is a part of a runtime's own heap, of which a native stack tells nothing."""
    if not managed or holder.lost_count or holder.source == Source.GO:
        return False
    if holder.source in (Source.HEAP, Source.CENSUS) and managed.kind not in INTERPRETERS:
        return False
    at = first_own_index(holder.stack)
    return at is None or holder.stack.frames[at].module in (managed.module, ANONYMOUS_CODE)


def _may_hold(holder: Holder, growth: int, *, is_held: bool) -> bool:
    # Go lets its heap reach twice what is live, and its profile is up to two collections old.
    least = growth / (8 if holder.source == Source.GO else 2)
    return least <= holder.added_bytes and (is_held or holder.added_bytes <= 1.5 * growth)


def _taken(holders: Sequence[Holder], rounding: float) -> int:
    return sum(
        round(rounding * (each.added_bytes + each.touched(each.lost_bytes or 0)))
        + each.count * _BYTES_BESIDE_A_BLOCK * (not each.replaced_bytes)
        for each in holders
    )


def part_of(growth: Growth, size: int) -> Growth:
    rate = growth.bytes_per_hour
    return replace(growth, bytes=size, bytes_per_hour=rate and rate * size // growth.bytes)


def _are_in(reading: AccountReading, addresses: Words) -> bool:
    """Whether most of these blocks are glibc's."""
    sample = addresses[:: 1 + len(addresses) // 1000]
    index = reading.starts.searchsorted(sample + np.uint64(1)) - 1
    return bool(len(reading.starts) and (sample - reading.starts[index] <= 16).mean() > 0.5)


def _coarse(resident: Resident) -> Account:
    kinds = (PartKind.ANONYMOUS, PartKind.SHARED, PartKind.FILES, PartKind.SWAP)
    sizes = (resident.anonymous, resident.shared, resident.file, resident.swap)
    return Account(
        tuple(each for each in map(AccountPart, kinds, sizes, strict=True) if each.bytes)
    )


def _without_heap(account: Account) -> Account:
    sizes: Counter[PartKind] = Counter()
    for each in account.parts:
        sizes[PartKind.ANONYMOUS if each.kind in _IN_ANONYMOUS else each.kind] += each.bytes
    return Account(tuple(AccountPart(*each) for each in sizes.items()))


def _increased(first: Words, last: Words) -> BlocksOfSize | None:
    sizes, counts = np.unique(last, return_counts=True)
    ordered = np.sort(first)
    counts -= ordered.searchsorted(sizes, "right") - ordered.searchsorted(sizes)
    if not (counts > 0).any():
        return None
    best = (counts * sizes.astype(float)).argmax()
    return BlocksOfSize(int(sizes[best]), int(counts[best]))


def _pinning(sizes: Words, pinned: Records) -> BlocksOfSize | None:
    if not len(sizes):
        return None
    values, index, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    best = np.bincount(index, pinned).argmax()
    return BlocksOfSize(int(values[best]), int(counts[best]))

"""Sets the frees of older blocks against the new blocks. A full cache makes many, and adds nothing.

An older block has no stack. So the accounts tell how much was replaced, and the blocks' sizes, or
else their pages, tell whose that is.
"""

import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracer.arrays import Flags, Records, Words, index_in

Amounts = NDArray[np.float64]

_EXACT_SIZES, _CLASSES_AN_OCTAVE = 2048, 16
_CLASSES = _EXACT_SIZES // 16 + 64 * _CLASSES_AN_OCTAVE
# Less than this share of a stack is chance. One large free does not offset many small blocks.
_LEAST_SHARE = 0.1
_CLOSE = 0.05
_MOST_CANDIDATES = 6


@dataclass(frozen=True)
class NewBlocks:
    """Blocks that came between two accounts. With sampling, each stands for several."""

    # The stack that each belongs to, of `groups` in all.
    group: Records
    groups: int
    addresses: Words
    # Their usable sizes, and for how many blocks each stands.
    sizes: Words
    counts: Amounts
    is_lost: Flags
    # For each stack: a number that it shares with those that fill the same structure.
    kin: Records

    @property
    def kept_bytes(self) -> Amounts:
        return np.asarray(self.sizes * self.counts * ~self.is_lost)

    def sums(self, values: Amounts) -> Amounts:
        return np.bincount(self.group, values, self.groups).astype(float)


def replaced_in_walks(new: NewBlocks, first: Words, last: Words) -> Amounts:
    """Returns the share of each stack's kept bytes that took the place of older blocks.

    `first` and `last` have the size of each block that was in use, at the start and at the end.
    """
    classes, whole, kept = _classes(new.sizes), new.sizes * new.counts, new.kept_bytes
    freed_count = new.counts.sum() - (len(last) - len(first))
    freed = np.bincount(classes, whole, _CLASSES) + _by_class(first) - _by_class(last)
    likely = np.zeros(new.groups)
    is_open = freed[classes] > 0
    pairs, index = np.unique(
        classes[is_open] * new.groups + new.group[is_open], return_inverse=True
    )
    held, (of_class, of_group) = np.bincount(index, kept[is_open]), np.divmod(pairs, new.groups)
    for number in np.unique(of_class).tolist():
        rows = slice(*of_class.searchsorted([number, number + 1]))
        likely[of_group[rows]] += _divide(freed[number], held[rows], new.kin[of_group[rows]])
    return _shares(new, freed.sum(), likely, freed_count)


def replaced_in_pages(
    new: NewBlocks, old_pages: Words | None, growth: int, freed_count: float
) -> Amounts:
    """The same, for a heap that was not walked. `growth` is that of its private memory.

    A block on a page that the process already had is the likeliest to have replaced another.
    """
    freed, likely = (new.sizes * new.counts).sum() - growth, np.zeros(new.groups)
    if old_pages is not None:
        is_reused = index_in(old_pages, new.addresses & ~np.uint64(mmap.PAGESIZE - 1))[1]
        likely = new.sums(new.kept_bytes * is_reused)
    caches = _matching(freed, held := new.sums(new.kept_bytes), new.kin)
    return _shares(new, freed, likely if caches is None else held * caches, freed_count)


def _shares(new: NewBlocks, freed: float, likely: Amounts, freed_count: float) -> Amounts:
    """Divides the freed bytes: as is likely, then among those same stacks, and then among all."""
    held, counts = new.sums(new.kept_bytes), new.sums(new.counts * ~new.is_lost)
    replaced = _spread(freed, likely)
    has_turnover = replaced > 2 * _LEAST_SHARE * held
    for room in ((held - replaced) * has_turnover, (held - replaced) * ~has_turnover):
        replaced += _spread(freed - replaced.sum(), room)
    shares = replaced / np.maximum(held, 1)
    shares[shares > 1 - _CLOSE] = 1
    is_plausible = freed_count >= _LEAST_SHARE * shares * counts
    return np.where(is_plausible & (shares >= _LEAST_SHARE), shares, 0)


def _divide(amount: float, held: Amounts, kin: Records) -> Amounts:
    caches = _matching(amount, held, kin)
    return _spread(amount, held if caches is None else held * caches)


def _matching(amount: float, held: Amounts, kin: Records) -> Flags | None:
    """Marks the structures that together hold just what was freed, if only one choice does.

    Those are the caches. A stack either replaces blocks or adds them, and seldom does both.
    """
    for numbers in (kin, np.arange(len(held))):
        sums = np.bincount(numbers, held)
        largest = np.argsort(-sums)[:_MOST_CANDIDATES]
        largest = largest[sums[largest] > _CLOSE * amount / 2]
        choices = np.arange(2 ** len(largest))[:, None] >> np.arange(len(largest)) & 1
        errors = np.abs(choices @ sums[largest] - amount)
        best, *others = np.argsort(errors).tolist()
        if (
            errors[best] <= _CLOSE * amount
            and others
            and errors[others[0]] > 2 * errors[best] + _CLOSE * amount / 5
        ):
            return np.isin(numbers, largest[choices[best] > 0])
    return None


def _spread(amount: float, room: Amounts) -> Amounts:
    return np.asarray(room * np.clip(amount / max(room.sum(), 1), 0, 1))


def _by_class(sizes: Words) -> Amounts:
    values, counts = np.unique(sizes, return_counts=True)
    return np.bincount(_classes(values), values * counts.astype(float), _CLASSES).astype(float)


def _classes(sizes: Words) -> NDArray[np.int64]:
    octaves = np.log2(np.maximum(sizes, _EXACT_SIZES) / _EXACT_SIZES)
    small = np.minimum(sizes, _EXACT_SIZES).astype(np.int64) // 16
    return np.asarray(small + (octaves * _CLASSES_AN_OCTAVE).astype(np.int64))


def usable_sizes(requested: Words) -> Words:
    """Returns the sizes that glibc gives. A chunk also has the first word of the next."""
    return np.maximum((requested + np.uint64(23)) & ~np.uint64(15), 32) - np.uint64(8)

"""Which stacks grow. One cause may be spread so thinly that no stack shows it by itself."""

from collections.abc import Hashable, Sequence

import numpy as np

from tracer.analysis.callers import first_own_index, function_key
from tracer.analysis.trend import LEAST_SECONDS_FOR_VERDICT, growth_per_second
from tracer.arrays import Records
from tracer.capture.model.stacks import Stack


def stack_rates(times: Sequence[float], sizes: Records, stacks: Sequence[Stack]) -> Records:
    """Returns the bytes a second by which each row of `sizes` grows, or 0.

    Those that do not grow alone are added up by their function, and then all together. A buffer
    that is resized moves to whichever stack did that last.
    """
    rates = growth_per_second(times, sizes)
    if times[-1] - times[0] < LEAST_SECONDS_FOR_VERDICT:
        return rates
    gains = (sizes[:, -1] - sizes[:, : len(times) // 2].max(axis=1, initial=0)).clip(0)
    rest = np.flatnonzero((rates == 0) & sizes.any(axis=1))
    numbers: dict[Hashable, int] = {}
    sites = [numbers.setdefault(_site(stacks[at]), len(numbers)) for at in rest.tolist()]
    rates[rest] = _joint_rates(times, sizes[rest], np.array(sites, np.intp), sizes[rest, -1])
    rest = rest[(rates[rest] == 0) & (gains[rest] > 0)]
    # These were picked for ending high, so the others must not have fallen as far.
    if 2 * (sizes[rates == 0, -1] - sizes[rates == 0, len(times) // 2]).sum() > gains[rest].sum():
        rates[rest] = _joint_rates(times, sizes[rest], np.zeros(len(rest), np.intp), gains[rest])
    return rates


def _joint_rates(
    times: Sequence[float], sizes: Records, sets: Records, weights: Records
) -> Records:
    """Judges each set of rows as one, and divides its rate among them by weight."""
    totals = np.zeros((sets.max(initial=-1) + 1, len(times)), np.int64)
    np.add.at(totals, sets, sizes)
    shares = weights / np.maximum(np.bincount(sets, weights)[sets], 1)
    return np.asarray(growth_per_second(times, totals)[sets] * shares)


def _site(stack: Stack) -> Hashable:
    at = first_own_index(stack)
    return None if at is None else function_key(stack.frames[at])

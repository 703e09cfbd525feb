"""Whether a series of sizes is growing: a verdict that noise, one step or a burst do not fool."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A shorter trace gets no verdict of growth, and the next shorter no rate.
LEAST_SECONDS_FOR_VERDICT = 3
LEAST_SECONDS_FOR_RATE = 5
LEAST_STEPS, _LEAST_STEP_SHARE = 3, 0.05
# Stairs rise by this much of their height in steps. Their next gap is up to this much longer.
_IN_STEPS, _MOST_GAPS = 0.8, 2.2
_NEARLY_ALL = 0.97
_SLOWING, _KEEPING_PACE, _MOST_SAMPLES = 0.3, 0.75, 0.5
# By chance alone, the floor of a steady pool often rises by once or twice its noise.
_NOISE_MARGIN = 4


def growth_per_second(
    times: Sequence[float], sizes: NDArray[Any], least_steps: int = LEAST_STEPS
) -> NDArray[np.float64]:
    """The rate of each row of `sizes`, or 0 if it is steady.

    What counts is the floor: at each time, the least that the size ever is from then on. It must
    rise several times, by far more than the noise above it, and without levelling off. A floor
    that rises smoothly is judged by the quarters of the trace, and another by its own steps.
    """
    span = times[-1] - times[0] if times else 0
    if span < LEAST_SECONDS_FOR_VERDICT:
        return np.zeros(len(sizes))
    floor = np.minimum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]
    noise = np.median(sizes - floor, axis=1)
    rates = _smooth_rates(times, floor, noise)
    # Growth that goes on after a warm-up has slowed down once, and must then keep its pace.
    if span >= 2 * LEAST_SECONDS_FOR_VERDICT:
        later = slice(len(times) // 2, None)
        after = _smooth_rates(
            times[later],
            floor[:, later],
            np.median((sizes - floor)[:, later], axis=1),
            _KEEPING_PACE,
        )
        is_unbroken = (np.diff(floor[:, later], axis=1) > 0).mean(axis=1) > _MOST_SAMPLES
        rates = np.where(rates > 0, rates, after * is_unbroken)
    return np.where(rates > 0, rates, _rates_of_stairs(times, floor, noise, least_steps))


def _smooth_rates(
    times: Sequence[float], floor: NDArray[Any], noise: NDArray[Any], evenness: float = 0
) -> NDArray[np.float64]:
    """Each of the last three quarters must rise by `evenness` of what the steepest does."""
    span = times[-1] - times[0]
    marks = [int(np.abs(np.array(times) - times[0] - span * q / 4).argmin()) for q in range(1, 5)]
    second, third, fourth = (
        (floor[:, end] - floor[:, start]) / max(times[end] - times[start], 1e-9)
        for start, end in pairwise(marks)
    )
    half = marks[1]
    steps = (np.diff(floor[:, half:], axis=1) > 0).sum(axis=1)
    is_growing = (
        (steps >= LEAST_STEPS)
        & (third > 0)
        & (np.minimum(second, third) >= evenness * np.maximum(np.maximum(second, third), fourth))
        & (floor[:, marks[2]] - floor[:, marks[0]] > _NOISE_MARGIN * noise)
        & (fourth > max(_SLOWING, evenness) * np.maximum(second, third))
    )
    # Near its end the floor still holds what is about to be freed, so the slower half counts.
    recent = (floor[:, -1] - floor[:, half]) / max(times[-1] - times[half], 1e-9)
    rate = np.where(noise > 0, np.minimum(recent, 1.25 * np.maximum(second, third)), recent)
    return np.asarray(np.where(is_growing, rate, 0), np.float64)


def _rates_of_stairs(
    times: Sequence[float], floor: NDArray[Any], noise: NDArray[Any], least_steps: int
) -> NDArray[np.float64]:
    rates = np.zeros(len(floor))
    rises = np.diff(floor, axis=1)
    least = np.maximum(_NOISE_MARGIN * noise, _LEAST_STEP_SHARE * rises.sum(axis=1))
    is_rise = rises > least[:, None]
    # Rises that follow each other are one step.
    is_last = is_rise & ~np.pad(is_rise[:, 1:], ((0, 0), (0, 1)))
    is_stairs = (rises * is_rise).sum(axis=1) >= _IN_STEPS * rises.sum(axis=1)
    is_stairs &= is_last.sum(axis=1) >= least_steps
    for row in np.flatnonzero(is_stairs).tolist():
        rates[row] = _rate_of_steps(times, floor[row], np.flatnonzero(is_last[row]) + 1)
    return rates


def _rate_of_steps(times: Sequence[float], floor: NDArray[Any], ends: NDArray[np.intp]) -> float:
    """Steps have stopped once the next is overdue. A buffer that doubles waits twice as long."""
    first, before, last = (times[at] for at in ends[[0, -2, -1]].tolist())
    earlier, latest = np.diff(floor[np.append(0, ends)[-3:]]).tolist()
    is_overdue = times[-1] - last > min(_MOST_GAPS * (last - before), last - times[0])
    if is_overdue or latest < _SLOWING * earlier:
        return 0
    return float((floor[ends[-1]] - floor[ends[0]]) / (last - first))


def level_seconds(times: Sequence[float], sizes: NDArray[Any]) -> float:
    """Returns for how long before its end a series has been about as high as it ends."""
    is_up = sizes - sizes[0] >= _NEARLY_ALL * (sizes[-1] - sizes[0])
    return float(times[-1] - times[int(is_up.argmax())])


def per_hour(rate: float, times: Sequence[float]) -> int | None:
    return round(rate * 3600) if rate and times[-1] - times[0] >= LEAST_SECONDS_FOR_RATE else None


class Series[T]:
    """Evenly spaced samples of a run of any length, in constant memory."""

    def __init__(self, first_step: float, capacity: int = 64) -> None:
        self._step = first_step
        self._capacity = capacity
        self.times: list[float] = []
        self.values: list[T] = []

    def is_due(self, time: float) -> bool:
        return not self.times or time >= self.times[-1] + 0.9 * self._step

    def add(self, time: float, value: T) -> None:
        if len(self.times) == self._capacity:
            self.times, self.values = self.times[::2], self.values[::2]
            self._step *= 2
        self.times.append(time)
        self.values.append(value)

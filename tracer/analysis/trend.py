"""Whether a series of sizes is growing: a verdict that noise, one step or a burst do not fool."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A shorter trace gets no verdict of growth, and the next shorter no rate.
LEAST_SECONDS_FOR_VERDICT = 3
LEAST_SECONDS_FOR_RATE = 5
_LEAST_STEPS = 3
_SLOWING = 0.3
# By chance alone, the floor of a steady pool often rises by once or twice its noise.
_NOISE_MARGIN = 4


def growth_per_second(times: Sequence[float], sizes: NDArray[Any]) -> NDArray[np.float64]:
    """The rate of each row of `sizes`, or 0 if it is steady.

    What counts is the floor: at each time, the least that the size ever is from then on. It must
    rise in each of the last two quarters, in several steps, by far more than the noise above it,
    and without levelling off.
    """
    span = times[-1] - times[0] if times else 0
    if span < LEAST_SECONDS_FOR_VERDICT:
        return np.zeros(len(sizes))
    floor = np.minimum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]
    marks = [int(np.abs(np.array(times) - times[0] - span * q / 4).argmin()) for q in range(1, 5)]
    second, third, fourth = (
        (floor[:, end] - floor[:, start]) / max(times[end] - times[start], 1e-9)
        for start, end in pairwise(marks)
    )
    half = marks[1]
    steps = (np.diff(floor[:, half:], axis=1) > 0).sum(axis=1)
    noise = np.median(sizes - floor, axis=1)
    is_growing = (
        (steps >= _LEAST_STEPS)
        & (third > 0)
        & (floor[:, marks[2]] - floor[:, marks[0]] > _NOISE_MARGIN * noise)
        & (fourth > _SLOWING * np.maximum(second, third))
    )
    # Near its end the floor still holds what is about to be freed, so the slower half counts.
    recent = (floor[:, -1] - floor[:, half]) / max(times[-1] - times[half], 1e-9)
    rate = np.where(noise > 0, np.minimum(recent, 1.25 * np.maximum(second, third)), recent)
    return np.asarray(np.where(is_growing, rate, 0), np.float64)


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

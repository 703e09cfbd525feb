"""From blocks that were sampled by their bytes to an estimate of all of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.abi import const

DISTANCES: int = const.DISTANCES


def sample_distances(rate: int) -> NDArray[np.uint64]:
    """Bytes from one sample to the next, to be drawn at random. They are spread exponentially."""
    distances = -np.log1p(-(np.arange(DISTANCES) + 0.5) / DISTANCES)
    return np.asarray(np.maximum(1, (distances * rate / distances.mean()).round()), np.uint64)


def chance(size: Any, rate: int) -> Any:
    """Returns the chance that a block of this size is sampled, when samples are a mean of `rate`
    bytes apart.
    """
    return -np.expm1(-np.maximum(size, 1).astype(float) / rate)


def variance(size: Any, rate: int) -> Any:
    """What one sampled block adds to the variance of the estimated bytes."""
    likelihood = chance(size, rate)
    return (size / likelihood) ** 2 * (1 - likelihood)


def scaled(size: int, count: int, rate: int) -> tuple[int, int, float]:
    """The bytes, blocks and variance that `count` equal samples of `size` in all stand for."""
    if rate <= 1 or not size or not count:
        return size, count, 0
    likelihood = float(chance(size / count, rate))
    return (
        int(size / likelihood),
        int(count / likelihood),
        count * float(variance(size / count, rate)),
    )

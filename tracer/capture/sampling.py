"""From blocks that were sampled by their bytes to an estimate of all of them."""

import math


def scaled(size: int, count: int, rate: int) -> tuple[int, int, int]:
    """Returns the bytes, the blocks, and the standard error of the bytes.

    With samples a mean of `rate` bytes apart, and exponentially spread, a block of n bytes is
    sampled with probability 1 - exp(-n / rate). `size` is the total of `count` equal blocks.
    """
    if rate <= 1 or not size or not count:
        return size, count, 0
    chance = -math.expm1(-size / count / rate)
    return (
        int(size / chance),
        int(count / chance),
        round(size / chance * math.sqrt((1 - chance) / count)),
    )

"""Growing or steady."""

import random

import numpy as np
import pytest

from tracer.analysis.trend import Series, growth_per_second

STEADY = {
    "flat": lambda t, noise: 1000 + noise,
    "one step": lambda t, noise: 1000 * (t > 70) + noise,
    "two steps": lambda t, noise: 1000 * (t > 60) + 1000 * (t > 90),
    "a cache that fills": lambda t, noise: 100 * min(t, 65) + noise,
    "a cache that fills ever more slowly": lambda t, noise: 9000 * (1 - 0.93**t),
    "three steps at the start": lambda t, noise: 1000 * min(t // 8, 3),
    "steps that shrink": lambda t, noise: 9000 * (t > 10) + 2000 * (t > 40) + 590 * (t > 70),
    "a burst that drains": lambda t, noise: 100 * t * (t < 90) + noise,
    "a sawtooth": lambda t, noise: 100 * (t % 17) + noise,
}


GROWING = {
    "a line": lambda t, noise: 100 * t + noise,
    "stairs": lambda t, noise: 1000 * (t // 10),
    "a few large steps": lambda t, noise: 3000 * ((t + 25) // 30) * (t < 94) + 9000 * (t >= 94),
    "a leak under a sawtooth": lambda t, noise: 100 * t + 100 * (t % 9),
    "a leak after a large start": lambda t, noise: 100 * t + 10**6 * (t > 3),
    "a leak that starts late": lambda t, noise: 100 * max(0, t - 45),
}


def rates(shape):
    generator, times = random.Random(9), [t * 100 / 63 for t in range(64)]
    sizes = [[shape(t, generator.uniform(0, 300)) for t in times] for _ in range(300)]
    return growth_per_second(times, np.array(sizes))


@pytest.mark.parametrize("name", STEADY)
def test_steady(name):
    assert not rates(STEADY[name]).any()


@pytest.mark.parametrize("name", GROWING)
def test_growing(name):
    assert rates(GROWING[name]) == pytest.approx(100, rel=0.25)


@pytest.mark.parametrize("blocks", [4, 16, 200])
def test_a_pool_whose_blocks_come_and_go_at_random(blocks):
    generator, sizes = np.random.default_rng(3), [np.zeros(1000, int)]
    for _ in range(40):
        sizes.append(generator.binomial(sizes[-1], 0.5) + generator.poisson(blocks / 2, 1000))
    times, steady = [t / 4 for t in range(41)], np.array(sizes).T
    leak = np.linspace(0, 20 * blocks**0.5, 41)
    assert growth_per_second(times, steady).astype(bool).mean() < 0.01
    assert growth_per_second(times, steady + leak).astype(bool).mean() > 0.98


@pytest.mark.parametrize("end", range(65, 128, 7))
def test_a_buffer_that_doubles(end):
    times = np.linspace(0, end, 64)
    sizes = 2 ** np.floor(np.log2(times + 1))
    assert growth_per_second(times.tolist(), sizes[None])[0] == pytest.approx(1, rel=0.6)


def test_growth_that_goes_on_after_a_warm_up():
    assert rates(lambda t, noise: 100 * t + 10**4 * min(t, 35)) == pytest.approx(100)


def test_a_short_trace_tells_nothing():
    assert not growth_per_second([t / 10 for t in range(20)], np.arange(20)[None, :]).any()


def test_a_series_stays_small_and_even():
    series = Series(1)
    for time in range(100_000):
        if series.is_due(time):
            series.add(time, time)
    gaps = np.diff(series.times)
    assert series.times[0] == 0
    assert 32 <= len(series.times) <= 64
    assert gaps.max() < 1.3 * gaps.min()

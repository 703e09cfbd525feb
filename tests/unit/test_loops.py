"""Finding the cycle in a series of calls."""

import random

from tracer.recording.spins.loops import shortest_period


def test_the_period_is_the_shortest():
    generator = random.Random(6)
    for _ in range(1000):
        cycle = generator.choices("abc", k=generator.randint(1, 16))
        items = (cycle * 65)[generator.randrange(len(cycle)) :][:64]
        shortest = next(
            n for n in range(1, 17) if cycle[n:] + cycle[:n] == cycle or n == len(cycle)
        )
        assert shortest_period(items) == shortest
        items[generator.randrange(64)] = "x"
        assert shortest_period(items) is None

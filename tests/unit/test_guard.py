"""When the cost guard trips."""

import pytest

from tracer.commands.leaks.overhead import OverheadLimit, Spent


def first_trip(limit, share_at, cpu=1.0):
    """The process is always runnable, and gets `cpu` of a CPU."""
    guard, cost = OverheadLimit(limit), 0
    for now in (tick / 20 for tick in range(1, 1000)):
        cost += cpu * share_at(now) / 20
        if guard.share_if_tripped(now, Spent(cost, now * cpu, now * (1 - cpu))):
            return now
    return None


@pytest.mark.parametrize("cpu", [1, 0.4, 0.05])
def test_the_guard_trips_within_a_second(cpu):
    assert 10.5 < first_trip(0.5, lambda now: 0.8 * (now > 10), cpu) <= 10.75


def test_the_guard_spares_what_is_light_or_brief():
    assert first_trip(0.5, lambda now: 0.45) is None
    assert first_trip(0.5, lambda now: 10 < now <= 10.5) is None
    assert first_trip(0.5, lambda now: 4 * (10 < now <= 10.5)) is None
    assert first_trip(0.5, lambda now: now % 3 < 0.4) is None
    assert first_trip(float("inf"), lambda now: 2) is None


@pytest.mark.parametrize(("share", "trips"), [(0.1, False), (0.6, True)])
def test_the_guard_counts_the_time_of_every_thread(share, trips):
    guard, times = OverheadLimit(0.5), [tick / 20 for tick in range(200)]
    assert any(guard.share_if_tripped(t, Spent(16 * share * t, 16 * t)) for t in times) == trips


def test_the_guard_adds_up_bursts_that_keep_coming():
    assert first_trip(0.5, lambda now: now % 0.6 < 0.4) < 5.5

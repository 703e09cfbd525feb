"""What the probes cost a target, and when that is too much."""

import bisect
from dataclasses import dataclass

from tracer.kernel.calibration import TrapCosts
from tracer.recording.blocks.tables import Usage

# The cost is too high if every moment of one span is over the limit, or the mean of a long one.
_MOMENT_SECONDS, _SPAN_SECONDS, _LONG_SPAN_SECONDS = 0.2, 0.55, 5
# A burst that is over still weighs on the moment after it.
_LAST_SECONDS = 0.05
# A process that pays less than this share of a CPU waits for the CPU for other reasons.
_LEAST_COST = 0.02


def cost_seconds(usage: Usage, traps: TrapCosts) -> float:
    walk = usage["walk_ns"] / usage["timed_walks"] if usage["timed_walks"] else 0
    nanoseconds = (
        usage["emulated_traps"] * traps.emulated
        + usage["stepped_traps"] * traps.stepped
        + usage["walks"] * walk
    )
    return float(nanoseconds / 1e9)


@dataclass(frozen=True)
class Spent:
    """Totals so far, in seconds."""

    # The probes' own time on a CPU.
    cost: float = 0
    # How long the threads that met probes were on a CPU, and how long they waited for one.
    running: float = 0
    waiting: float = 0
    # How long processes were held, at a fork, an exec or their exit.
    held: float = 0


class OverheadLimit:
    """Judges the cost against the time that the target really has.

    A process that gets a quarter of a CPU loses four seconds for each one that the probes take.
    One with four threads at work has four seconds in each.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._times: list[float] = []
        self._totals: list[Spent] = []
        self._over_since: float | None = None

    def share_if_tripped(self, now: float, spent: Spent) -> float | None:
        stale = max(0, self._index(now - _LONG_SPAN_SECONDS))
        self._times, self._totals = [*self._times[stale:], now], [*self._totals[stale:], spent]
        if self._share(_MOMENT_SECONDS) <= self._limit:
            self._over_since = None
        elif self._over_since is None:
            self._over_since = now
        elif now - self._over_since >= _SPAN_SECONDS and self._share(_LAST_SECONDS) > self._limit:
            return self._share(_SPAN_SECONDS)
        is_long = now - self._times[0] >= _LONG_SPAN_SECONDS
        mean = self._share(_LONG_SPAN_SECONDS) if is_long else 0
        return mean if mean > self._limit else None

    def _index(self, time: float) -> int:
        return bisect.bisect(self._times, time + 1e-6) - 1

    def _share(self, seconds: float) -> float:
        """The kernel adds up the times on and off a CPU in lumps, so those get a whole second."""
        now, last = self._times[-1], self._totals[-1]
        start, earlier = (max(0, self._index(now - each)) for each in (seconds, max(1, seconds)))
        span = max(seconds, now - self._times[start])
        cost = (last.cost - self._totals[start].cost) / span
        running = last.running - self._totals[earlier].running
        waiting = last.waiting - self._totals[earlier].waiting
        if cost > _LEAST_COST and running > 0:
            at_once = (running + waiting) / max(_MOMENT_SECONDS, now - self._times[earlier])
            cost *= (1 + waiting / running) / max(1, at_once)
        return cost + (last.held - self._totals[start].held) / span

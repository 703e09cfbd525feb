"""What the probes cost a target, and the guard that stops a trace that costs too much."""

from collections import deque
from typing import Any

from tracer.kernel.calibration import TrapCosts

GUARD_SECONDS = 5


def cost_seconds(usage: Any, traps: TrapCosts) -> float:
    """`usage` has the fields of a struct heap_usage, as numbers."""
    walk = usage["walk_ns"] / usage["timed_walks"] if usage["timed_walks"] else 0
    nanoseconds = (
        usage["emulated_traps"] * traps.emulated
        + usage["stepped_traps"] * traps.stepped
        + usage["walks"] * walk
    )
    return float(nanoseconds / 1e9)


class OverheadGuard:
    """Trips when the cost stays over a share of one CPU for GUARD_SECONDS."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._samples: deque[tuple[float, float]] = deque()
        self._over_since: float | None = None

    def share_if_tripped(self, now: float, cost: float) -> float | None:
        samples = self._samples
        samples.append((now, cost))
        # Each moment is judged by the second before it, so that one pause does not reset the guard.
        while len(samples) > 2 and samples[1][0] <= now - 1:
            samples.popleft()
        then, earlier_cost = samples[0]
        share = (cost - earlier_cost) / (now - then) if now > then else 0
        if share <= self._limit:
            self._over_since = None
        elif self._over_since is None:
            self._over_since = now
        elif now - self._over_since >= GUARD_SECONDS:
            return share
        return None

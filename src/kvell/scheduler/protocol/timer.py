"""Learns what steps cost from the times of the runner's calls."""

from __future__ import annotations

import math

from kvell.scheduler.cost import StepCost

_ALIKE = 0.2  # the relative difference in work below which two steps count as the same


class StepTimer:
    """If the runner reports at once, the time between two calls is that of the step between them.

    If it reports late, that time may belong to either of the two steps that are out: the earlier if it computes in the
    background, the later if it merely holds results back. So it counts only when the two are alike.
    """

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._since = self._work = self._earlier_work = 0.0

    def start(self, now: float, work: float, earlier_out: bool) -> None:
        self._since, self._work, self._earlier_work = now, work, self._work if earlier_out else 0.0

    def stop(self, now: float, reported: bool) -> None:
        certain = reported and not self._earlier_work
        if self._work and (certain or math.isclose(self._work, self._earlier_work, rel_tol=_ALIKE)):
            self._cost.observe(self._work, now - self._since)

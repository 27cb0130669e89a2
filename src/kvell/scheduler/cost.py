"""How long a step takes, learned from the steps that have run."""

from __future__ import annotations

import math
from collections.abc import Iterable

from kvell.scheduler.request import Span

_BLEND = 1.5  # reading and arithmetic overlap in part: 1 would add them, and infinity take the larger
_LEAST_GAIN = 0.15  # how far each measurement moves an estimate, once there have been a few
_LARGEST_SURPRISE = 0.7  # in log units; a step that the system interrupted says little about the next


class StepCost:
    """A step reads the weights once, in `base` seconds, and does its work at `rate` seconds per unit.

    The unit of work is one token that attends to nothing and predicts nothing.
    """

    def __init__(
        self, key_work: float = 0.0, output_work: float = 0.0, near_work: float = 0.0, window: int = 0
    ) -> None:
        """The work of attending to one key, of predicting one token, and more for each of the last `window` keys."""
        self._key_work, self._output_work, self._near_work, self._window = key_work, output_work, near_work, window
        self.base, self.rate = 0.02, 0.004  # guesses; only their ratio outlives the first measurement
        self._base_evidence = self._rate_evidence = 0.0

    @property
    def measured_rate(self) -> float | None:
        """None until steps that were mostly arithmetic have been timed."""
        return self.rate if self._rate_evidence >= 0.5 else None

    def work(self, start: int, length: int, outputs: int = 0) -> float:
        keys = start + length / 2
        attending = self._key_work * keys + self._near_work * min(keys, self._window)
        return length * (1 + attending) + self._output_work * outputs

    def work_of(self, spans: Iterable[Span]) -> float:
        return sum(self.work(span.start, span.length, span.outputs) for span in spans)

    def length_for(self, start: int, work: float, scored: bool) -> int:
        """The longest span from `start` that takes no more than `work`."""
        linear = 1 + self._key_work * start + self._near_work * min(start, self._window) + self._output_work * scored
        growth = self._key_work + self._near_work * (start < self._window)
        return int(2 * work / (linear + math.sqrt(linear**2 + 2 * growth * work)))

    def seconds(self, work: float) -> float:
        return float((self.base**_BLEND + (self.rate * work) ** _BLEND) ** (1 / _BLEND))

    def work_within(self, seconds: float) -> float:
        return float((max(seconds, self.base) ** _BLEND - self.base**_BLEND) ** (1 / _BLEND) / self.rate)

    def observe(self, work: float, seconds: float) -> None:
        """Moves each estimate towards the measurement, by the share of the step that it explains."""
        expected = self.seconds(work)
        surprise = math.log(max(seconds, 1e-6) / expected)
        share = (self.rate * work / expected) ** _BLEND
        if self._base_evidence + self._rate_evidence == 0:
            base_gain = rate_gain = 1.0
        else:
            surprise = max(-_LARGEST_SURPRISE, min(_LARGEST_SURPRISE, surprise))
            base_gain = (1 - share) * max(_LEAST_GAIN, 1 / (1 + self._base_evidence))
            rate_gain = share * max(_LEAST_GAIN, 1 / (1 + self._rate_evidence))
        self.base *= math.exp(base_gain * surprise)
        self.rate *= math.exp(rate_gain * surprise)
        self._base_evidence += (1 - share) ** 4  # only a step that one of them dominates tells them apart
        self._rate_evidence += share**4
